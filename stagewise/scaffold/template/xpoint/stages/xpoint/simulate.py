"""Make the default data: short runs of synthetic MHD turbulence and current sheets."""

from pathlib import Path

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, say
from stagewise.core.files import atomic_folder
from stagewise.tasks.xpoint.field.paths import SIMULATED
from stagewise.tasks.xpoint.simulate import Simulate, simulate


def main() -> None:
    settings = params.load("simulate", Simulate)
    source = Path(str((params.read().get("convert") or {}).get("source", SIMULATED)))
    with atomic_folder(SIMULATED) as folder:
        if source.resolve().is_relative_to(SIMULATED.resolve()):
            simulate(settings, folder)
            runs = counted(settings.runs + settings.sheets, "run")
            summary = f"{runs} of {counted(settings.frames, 'frame')}"
            summary += f", {settings.size}×{settings.size} → {SIMULATED}"
        else:
            summary = f"not needed, as convert.source is {source}"
    say(f"simulate: {summary}")


if __name__ == "__main__":
    run(main)
