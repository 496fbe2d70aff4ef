"""Make the default data: short runs of synthetic MHD turbulence and current sheets."""

from pathlib import Path

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.core.files import atomic_folder
from stagewise.tasks.xpoint.field.paths import SIMULATED
from stagewise.tasks.xpoint.simulate import Simulate, simulate


def main() -> None:
    settings = params.load("simulate", Simulate)
    convert = params.read().get("convert") or {}
    source = Path(str(convert.get("source", SIMULATED)))

    with atomic_folder(SIMULATED) as folder:  # which DVC expects, even if it stays empty
        if source.resolve().is_relative_to(SIMULATED.resolve()):
            simulate(settings, folder)
            runs = counted(settings.runs + settings.sheets, "run")
            frames = counted(settings.frames, "frame")
            summary = f"{runs} of {frames}, {settings.size}×{settings.size} → {SIMULATED}"
        else:
            summary = f"not needed, as convert.source is {source}"

    say(f"simulate: {summary}")


if __name__ == "__main__":
    run(main)
