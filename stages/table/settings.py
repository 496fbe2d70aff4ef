"""The `model` section."""

from pydantic import Field

from stages.params import Section


class Model(Section):
    width: int = Field(64, ge=1, description="Numbers in each layer.")
    blocks: int = Field(2, ge=0, description="Residual blocks, of two layers each.")
    embedding: int = Field(8, ge=1, description="Numbers that stand for a category.")
    dropout: float = Field(0.2, ge=0, lt=1, description="Within each block.")
