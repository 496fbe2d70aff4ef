"""Where a stage runs: the `runtime` section, and the devices, threads and memory that it gets.

No stage depends on that section, so machines share one dvc.lock.
"""

import importlib.util
import os
import re
import resource
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator

from stagewise.core import params
from stagewise.core.console import UserError, counted, warn
from stagewise.core.parallel import cores
from stagewise.core.params import Section
from stagewise.core.task import find_task
from stagewise.training.names import Accelerator, device_name

PROCESSES_PER_CORE = 2
LEAST_SHARE = 3  # of a batch on each device, in samples, for batch normalisation's statistics
MOST_WORKERS = 16  # that `auto` gives a rank
LOGGERS = {  # each named as its package, and as the extra of stagewise that brings it
    "dvclive": "dvclive.lightning.DVCLiveLogger",
    "tensorboard": "lightning.pytorch.loggers.TensorBoardLogger",
    "mlflow": "lightning.pytorch.loggers.MLFlowLogger",
}
# The builds of the pinned torch, the newest first: the oldest driver that each runs on, and the
# lowest and highest compute capability that it has kernels for.
BUILDS = {"cu130": (580, 7.5, 12.9), "cu129": (525, 7.5, 12.9), "cu126": (525, 5.0, 9.0)}


def _seconds(value: object) -> object:
    """Read a duration as SLURM writes it."""
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    if not (match := re.fullmatch(r"(?:(\d+)[-:])?(\d+):(\d\d):(\d\d)", value.strip())):
        raise ValueError("give seconds, HH:MM:SS or D-HH:MM:SS")
    days, hours, minutes, seconds = map(int, match.groups(0))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


class Runtime(Section):
    accelerator: Accelerator = Field(
        "auto", description="The kind of device; auto is cuda if there is a GPU, and else cpu."
    )
    devices: int | list[int] = Field(
        -1,
        description="Per node: a count, a list of GPU indices, or -1 for all the GPUs that a "
        "batch can feed (one process on a CPU). More than one means DDP.",
    )
    num_nodes: int = Field(1, ge=1, description="Number of machines; several need a launcher.")
    launcher: str | None = Field(None, description="A command that starts the ranks, such as srun.")
    threads: int | None = Field(
        None,
        ge=1,
        description="Threads per rank that compute; null shares out the cores, as far as the task "
        "can use them.",
    )
    workers: Annotated[int, Field(ge=0)] | Literal["auto"] = Field(
        "auto",
        description="Processes per rank that prepare batches; auto takes the cores that do not "
        f"compute, up to {MOST_WORKERS}.",
    )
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
    logger: str | None = Field(
        None,
        description="Also log training, under logs/: dvclive, tensorboard, mlflow, or a Lightning "
        "logger's class, such as CSVLogger or my_package.MyLogger.",
    )
    logger_kwargs: dict[str, Any] = Field({}, description="More arguments of that logger.")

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
    kind = device_kind(runtime.accelerator)
    existing = _count_devices(kind, f"params.yaml: runtime.accelerator is {runtime.accelerator}")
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
    if launched and kind == "cuda" and not isinstance(runtime.devices, list):
        indices = [index % existing for index in indices]  # each task may see only its own
    return [_device_at(kind, index, existing, asked) for index in indices]


def named_device(name: str) -> torch.device:
    """Find the device that a command's --device names, such as cpu or cuda:1."""
    accelerator, index = device_name(name)
    if (kind := device_kind(accelerator)) == "cpu":
        return torch.device(kind)
    asked = f"--device is {name}"
    return _device_at(kind, index, _count_devices(kind, asked), asked)


def share_threads(runtime: Runtime, processes: int) -> None:
    """Divide the cores among this node's processes, unless the user or launcher has."""
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    elif processes > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_allotted_cores() or max(1, torch.get_num_threads() // processes))


def count_workers(runtime: Runtime, device: torch.device, processes: int) -> int:
    """Count the workers of one of this node's processes.

    A GPU needs one core to drive it. On a CPU all compute, unless `runtime.threads` leaves some.
    """
    if runtime.workers != "auto":
        return runtime.workers
    rank_cores = _allotted_cores() or cores() // processes
    if device.type != "cpu":
        return min(max(rank_cores - 1, 1), MOST_WORKERS)
    threads = runtime.threads or rank_cores
    free = max(rank_cores - threads, 0)
    return min(free, threads, MOST_WORKERS)  # a worker keeps up with a thread


def _allotted_cores() -> int:
    return min(int(os.environ.get("SLURM_CPUS_PER_TASK", 0)), cores())


def spare_the_main_thread() -> None:
    """Keep threads that start after this from interrupting one that computes.

    With every core busy, gloo's threads otherwise cost a small model a tenth of its speed.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def device_kind(accelerator: str) -> str:
    """Turn a value of `runtime.accelerator` into torch's name for that type of device."""
    if accelerator == "auto":
        return "cuda" if _has_usable_gpu() else "cpu"
    if accelerator == "gpu":
        return "mps" if torch.backends.mps.is_available() else "cuda"
    return "xla" if accelerator == "tpu" else accelerator


@cache  # so that it warns once
def _has_usable_gpu() -> bool:
    if cause := why_unusable():
        warn(f"this runs on the CPU, as {cause}")
    return torch.cuda.is_available()


def _count_devices(kind: str, asked: str) -> int:
    """Count the devices of a kind, which must have some."""
    if kind == "cpu":
        return cores()
    if kind == "cuda":
        if cause := why_unusable():
            raise UserError(f"{asked}, but {cause}")
        count = torch.cuda.device_count()
    elif kind == "mps":
        count = torch.backends.mps.is_available()
    else:
        count = importlib.util.find_spec("torch_xla") is not None
    if not count:
        raise UserError(f"{asked}; there is none here")
    return int(count)


def _device_at(kind: str, index: int, existing: int, asked: str) -> torch.device:
    if index >= existing:
        raise UserError(f"{asked}, but this machine has {counted(existing, f'{kind} device')}")
    device = torch.device(kind, index)
    if kind == "cuda":
        require_kernels(device)
    return device


@cache
def why_unusable() -> str | None:
    """Explain why this machine's GPU is out of torch's reach. Return None if there is no GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return None
    said = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
    name, driver = _ask_the_driver("name"), _ask_the_driver("driver_version")
    if not name or not driver:
        return f"torch {torch.__version__} cannot start CUDA{said}; {_remedy()}" if said else None
    if not torch.version.cuda:
        return f"torch {torch.__version__} lacks CUDA, which this {name} needs; {_remedy()}"
    cause = f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} on this {name}"
    return f"{cause}, whose driver is {driver}{said}; {_remedy()}"


def require_kernels(device: torch.device) -> None:
    """Refuse a GPU on which the first kernel would fail."""
    if not torch.version.cuda:  # AMD's GPUs go by the name cuda too
        return
    with warnings.catch_warnings(action="ignore"):  # torch's own, which goes on to crash
        major, minor = torch.cuda.get_device_capability(device)
    # Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all later.
    built = [name.rstrip("af").split("_") for name in torch.cuda.get_arch_list()]
    can_run = (
        int(version) <= 10 * major + minor and (kind == "compute" or int(version) // 10 == major)
        for kind, version in built
    )
    if built and not any(can_run):
        raise UserError(
            f"{device}: torch {torch.__version__} has no kernels for the compute capability "
            f"{major}.{minor} of this {torch.cuda.get_device_name(device)}; "
            f"{_remedy(major + minor / 10)}"
        )


def _remedy(capability: float | None = None) -> str:
    """Say which build of torch, or which driver, this GPU needs."""
    # Drivers that cannot tell the capability are too old for any build.
    capability = capability or float(_ask_the_driver("compute_cap") or 0)
    driver = int((_ask_the_driver("driver_version") or "0").partition(".")[0])
    fitting = {
        build: oldest
        for build, (oldest, lowest, highest) in BUILDS.items()
        if not capability or lowest <= capability <= highest
    }
    if not fitting:
        return "no build suits it, so choose the CPU or another GPU"
    usable = [build for build, oldest in fitting.items() if not 0 < driver < oldest]
    if not usable:
        return f"have the driver updated to {min(fitting.values())} or newer"
    build = usable[0] if driver else usable[-1]
    if build == f"cu{torch.version.cuda}".replace(".", ""):
        return "the build is right, so look at the driver and at CUDA_VISIBLE_DEVICES"
    return f"install its {build} build: delete .venv, and run `make setup TORCH={build}`"


def _ask_the_driver(field: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    first = done.stdout.partition("\n")[0].strip()
    return None if done.returncode or "N/A" in first else first


def peak_memory_mb(device: torch.device) -> int:
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated() / 2**20)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20)
