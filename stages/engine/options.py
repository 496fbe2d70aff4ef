"""The trainer's parameters, the same for every task."""

from typing import Literal

from pydantic import Field

from stages.params import Section


class Amp(Section):
    dtype: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="What the network computes in; its weights stay float32."
    )


class Train(Section):
    batch_size: int = Field(16, ge=1, description="Samples in one step.")
    max_epochs: int = Field(5, ge=1, description="Most passes over the training samples.")
    max_steps: int | None = Field(None, ge=1, description="Most steps; null sets no limit.")
    lr: float = Field(0.006, gt=0, description="AdamW's learning rate, at its peak.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay, on matrices and kernels.")
    schedule: Literal["cosine", "constant"] = Field(
        "cosine", description="The rate after warm-up; cosine falls to zero at the last step."
    )
    warmup: float = Field(
        0.05, ge=0, lt=1, description="Share of the steps in which the rate rises."
    )
    gradient_clip_val: float = Field(
        1.0, ge=0, description="Largest norm of the gradient; 0 does not clip."
    )
    early_stopping: Literal["valid_loss"] | None = Field(
        "valid_loss", description="Stop when this no longer falls; null never stops early."
    )
    early_stopping_patience: int = Field(3, ge=1, description="Epochs to wait for it to fall.")
    early_stopping_min_delta: float = Field(0.0, ge=0, description="The least fall that counts.")
    load_best: bool = Field(
        True, description="Keep the weights of the epoch with the lowest valid_loss, not the last."
    )
