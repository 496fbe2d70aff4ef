"""Where and how a stage runs. No stage depends on it, so any machine shares one dvc.lock."""

from typing import Literal

from pydantic import Field

from stages.params import Section


class Runtime(Section):
    accelerator: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="The device; auto takes a CUDA GPU if there is one."
    )
    workers: int = Field(0, ge=0, description="Processes that prepare batches; 0 uses none.")
    progress: bool = Field(True, description="Show the progress of training and evaluation.")
