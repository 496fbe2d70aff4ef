"""Telling why torch cannot use an NVIDIA GPU, and which build of it could."""

import os
import shutil
import subprocess
import warnings
from functools import cache

import torch

from stagewise.core.console import UserError

# The builds of the pinned torch, the newest first: the oldest driver that each runs on, and the
# lowest and highest compute capability that it has kernels for.
BUILDS = {"cu130": (580, 7.5, 12.9), "cu129": (525, 7.5, 12.9), "cu126": (525, 5.0, 9.0)}


@cache
def why_unusable() -> str | None:
    """Explain why this machine's GPU is out of torch's reach. Return None if there is no GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return None
    said = "".join(f" ({str(it.message).partition('. ')[0]})" for it in caught[:1])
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
    older = [(kind, int(its)) for kind, its in built if int(its) <= 10 * major + minor]
    if built and not any(kind == "compute" or its // 10 == major for kind, its in older):
        raise UserError(
            f"{device}: torch {torch.__version__} has no kernels for the compute capability "
            f"{major}.{minor} of this {torch.cuda.get_device_name(device)}; "
            f"{_remedy(major + minor / 10)}"
        )


def _remedy(capability: float | None = None) -> str:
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
    if not (usable := [build for build, oldest in fitting.items() if not 0 < driver < oldest]):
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
