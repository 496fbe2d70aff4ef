"""Which devices of this machine `runtime` asks for."""

import importlib.util
import os
import sys
from contextlib import suppress

import torch

from stages.console import UserError, counted
from stages.engine.runtime import Runtime
from stages.formats.parallel import cores

PROCESSES_PER_CORE = 2


def choose_devices(runtime: Runtime, launched: int | None = None) -> list[torch.device]:
    """A device per process. `launched` is how many processes a launcher started here."""
    kind = _kind(runtime.accelerator)
    existing = _existing(kind)
    if not existing:
        raise UserError(
            f"params.yaml: runtime.accelerator is {runtime.accelerator}; there is none here"
        )
    asked = f"params.yaml: runtime.devices is {runtime.devices}"
    if isinstance(runtime.devices, list):
        if kind == "cpu":
            raise UserError(
                f"{asked}, but indices choose GPUs; on a CPU, give a count of processes"
            )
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


def share_threads(processes: int) -> None:
    """Divide the cores among this node's processes, unless the user or launcher has."""
    if processes > 1 and "OMP_NUM_THREADS" not in os.environ:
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
