"""Where and how a stage runs. No stage depends on it, so any machine shares one dvc.lock."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from stages.params import Section


def _seconds(value: object) -> object:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    if not (match := re.fullmatch(r"(?:(\d+)[-:])?(\d+):(\d\d):(\d\d)", value.strip())):
        raise ValueError("give seconds, HH:MM:SS or D-HH:MM:SS")
    days, hours, minutes, seconds = map(int, match.groups(0))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


class Runtime(Section):
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps", "tpu"] = Field(
        "auto", description="The kind of device; auto is cuda if there is a GPU, and else cpu."
    )
    devices: int | list[int] = Field(
        -1,
        description="Per node: a count, a list of GPU indices, or -1 for all GPUs (one process on "
        "a CPU). More than one means DDP.",
    )
    num_nodes: int = Field(1, ge=1, description="Machines; more than one needs a launcher.")
    launcher: str | None = Field(None, description="A command that starts the ranks, such as srun.")
    workers: int = Field(0, ge=0, description="Processes per rank that prepare batches.")
    checkpoint_seconds: Duration = Field(60, description="Time between checkpoints.")
    checkpoints_path: str = Field(
        "checkpoints", min_length=1, description="Where they go, from the project's root."
    )
    walltime: Duration | None = Field(
        None,
        description="Checkpoint and fail this long after train starts, as seconds or HH:MM:SS.",
    )
    progress: bool = Field(True, description="Show the progress of training and evaluation.")

    @field_validator("devices")
    @classmethod
    def _names_some(cls, devices: int | list[int]) -> int | list[int]:
        if isinstance(devices, list):
            if not devices or min(devices) < 0 or len(set(devices)) < len(devices):
                raise ValueError("list each index once, counting from 0")
        elif devices < 1 and devices != -1:
            raise ValueError("give a count, a list of indices, or -1")
        return devices
