"""The `model` section."""

from typing import Annotated, Literal

from pydantic import Field

from stagewise.core.params import Section


class Model(Section):
    network: Literal["ensemble", "mlp"] = Field(
        "ensemble", description="Members that share an MLP and embed each number, or one plain MLP."
    )
    width: int = Field(128, ge=1, description="Units in each hidden layer.")
    blocks: int = Field(
        2, ge=0, description="The ensemble's hidden layers, or the MLP's residual pairs of layers."
    )
    embedding: int = Field(8, ge=1, description="Size of each column's embedding.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Share of the hidden units to drop.")
    members: int = Field(8, ge=1, description="For the ensemble: how many members it has.")
    bins: int = Field(
        128,
        ge=1,
        description="For the ensemble: the most pieces that a number's range is cut into.",
    )
    threshold: Literal["auto", "accuracy", "f1"] | Annotated[float, Field(ge=0, le=1)] = Field(
        "auto",
        description="For two classes: the probability from which a row is positive, or what to "
        "choose it for on validation; auto is f1 if a class is below 20%, and else accuracy.",
    )
