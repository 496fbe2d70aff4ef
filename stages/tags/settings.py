"""The `model` section."""

from typing import Literal

from pydantic import Field

from stages.params import Section


class Model(Section):
    width: int = Field(256, ge=1, description="For the bag: the size of a term's vector.")
    term_dropout: float = Field(
        0.2, ge=0, lt=1, description="For the bag: the share of terms hidden in training."
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="Before the layer that scores the labels.")
    backbone: Literal["trained", "frozen", "bias"] = Field(
        "trained", description="For an encoder: train all of it, none of it, or only its biases."
    )
    backbone_lr: float = Field(
        0.03, gt=0, description="For an encoder: its learning rate as a share of train.lr."
    )
    thresholds: Literal["one", "per_label"] = Field(
        "one", description="Tuned on validation: one for the best micro F1, or one for each label."
    )
