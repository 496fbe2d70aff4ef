"""Where and how a stage runs. No stage depends on this section, so machines share one dvc.lock."""

import importlib.util
import os
import re
import sys
from contextlib import suppress
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator

from stages import params
from stages.console import UserError, counted
from stages.engine.task import find_task
from stages.formats.files.parallel import cores
from stages.params import Section

PROCESSES_PER_CORE = 2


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
    num_nodes: int = Field(1, ge=1, description="Number of machines; several need a launcher.")
    launcher: str | None = Field(None, description="A command that starts the ranks, such as srun.")
    threads: int | None = Field(
        None, ge=1, description="Threads per rank that compute; null shares out all the cores."
    )
    workers: int = Field(0, ge=0, description="Processes per rank that prepare batches.")
    checkpoint_seconds: Duration = Field(60, description="Seconds between checkpoints.")
    checkpoints_path: str = Field(
        "checkpoints",
        min_length=1,
        description="The folder for checkpoints, from the project's root.",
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


def load_runtime() -> Runtime:
    """Load `runtime` with the task's defaults."""
    task = find_task(params.load_project().task, "params.yaml")
    return params.load("runtime", Runtime, task.runtime_defaults)


def choose_devices(runtime: Runtime, launched: int | None = None) -> list[torch.device]:
    """Choose a device per process. `launched` is how many processes a launcher started here."""
    kind = _kind(runtime.accelerator)
    existing = _existing(kind)
    if not existing:
        asked = f"params.yaml: runtime.accelerator is {runtime.accelerator}"
        raise UserError(f"{asked}; there is none here")
    asked = f"params.yaml: runtime.devices is {runtime.devices}"
    if isinstance(runtime.devices, list):
        if kind == "cpu":
            raise UserError(f"{asked}, but indices choose GPUs; on a CPU, give a process count")
        indices = runtime.devices
    elif runtime.devices == -1:
        indices = list(range(launched or (existing if kind == "cuda" else 1)))
    else:
        indices = list(range(runtime.devices))
    if launched and launched != len(indices):
        raise UserError(f"{asked}, but the launcher started {launched} on this node; use -1")
    if kind == "cpu":
        if len(indices) > existing * PROCESSES_PER_CORE and not launched:
            raise UserError(f"{asked}, but this machine has {counted(existing, 'core')}")
        return [torch.device("cpu")] * len(indices)
    if max(indices) >= existing:
        raise UserError(f"{asked}, but this machine has {counted(existing, f'{kind} device')}")
    return [torch.device(kind, index) for index in indices]


def share_threads(runtime: Runtime, processes: int) -> None:
    """Divide the cores among this node's processes, unless the user or launcher has."""
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    elif processes > 1 and "OMP_NUM_THREADS" not in os.environ:
        allotted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
        torch.set_num_threads(allotted or max(1, torch.get_num_threads() // processes))


def spare_the_main_thread() -> None:
    """Keep threads that start after this from interrupting one that computes.

    With every core busy, gloo's threads otherwise cost a small model a tenth of its speed.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _kind(accelerator: str) -> str:
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "gpu":
        return "mps" if torch.backends.mps.is_available() else "cuda"
    return "xla" if accelerator == "tpu" else accelerator


def _existing(kind: str) -> int:
    if kind == "cpu":
        return cores()
    if kind == "cuda":
        return torch.cuda.device_count()
    if kind == "mps":
        return int(torch.backends.mps.is_available())
    return int(importlib.util.find_spec("torch_xla") is not None)
