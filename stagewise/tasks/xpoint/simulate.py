"""Make the default data: short runs of synthetic MHD turbulence and current sheets."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from stagewise.core import params
from stagewise.core.console import progress
from stagewise.core.parallel import threaded_map
from stagewise.tasks.xpoint.synthetic.mhd import Solver
from stagewise.tasks.xpoint.synthetic.sheets import sheets

EDDY_SPREAD = 0.3


class Simulate(params.Section):
    runs: int = Field(60, ge=1, description="Runs of turbulence, each from its own random start.")
    sheets: int = Field(
        16, ge=0, description="Runs of current sheets with plasmoids, beside those."
    )
    frames: int = Field(4, ge=1, description="Frames saved from each run.")
    interval: float = Field(0.2, gt=0, description="Time between frames, in Alfvén units.")
    modes: int = Field(128, ge=16, description="Side of the grid that the equations are solved on.")
    size: int = Field(256, ge=16, description="Side of the saved frames, in cells.")
    wavenumber: float = Field(
        6.2, ge=1, description="Eddies across the box at the start; runs vary by 30% around it."
    )
    diffusivity: float = Field(0.008, ge=0, description="Resistivity and viscosity.")
    seed: int = Field(0, ge=0, description="Seed of the initial conditions.")

    @model_validator(mode="after")
    def _saves_every_mode(self) -> Self:
        if self.size < self.modes:
            raise ValueError(f"size ({self.size}) must be at least modes ({self.modes})")
        return self


def simulate_run(settings: Simulate, index: int, folder: Path) -> list[dict[str, Any]]:
    """Write one run's frames below `folder`, and return their records. Sheets come last."""
    solver = Solver(settings.modes, settings.diffusivity)
    if (sheet := index - settings.runs) < 0:
        name, rng = f"run_{index:03}", np.random.default_rng([settings.seed, index])
        state = solver.turbulence(rng, settings.wavenumber * (1 + EDDY_SPREAD * rng.uniform(-1, 1)))
    else:
        name = f"sheets_{sheet:03}"
        state = sheets(solver, np.random.default_rng([settings.seed, sheet, 1]))
    axis = np.linspace(0, 2 * np.pi, settings.size, endpoint=False)
    (folder / name).mkdir()
    records = []
    for number in range(1, settings.frames + 1):
        state = solver.advance(state, settings.interval)
        field, flow = solver.vectors(state, settings.size)
        file, time = f"{name}/frame_{number}.npz", round(number * settings.interval, 12)
        bx, by = field.astype(np.float32)
        np.savez(folder / file, bx=bx, by=by, x=axis, y=axis, time=time)
        magnetic, kinetic = (round(float(np.square(it).mean()), 6) for it in (field, flow))
        record = {"file": file, "run": name, "frame": number, "time": time}
        records.append({**record, "magnetic_energy": magnetic, "kinetic_energy": kinetic})
    return records


def simulate(settings: Simulate, folder: Path) -> None:
    count = settings.runs + settings.sheets
    runs = threaded_map(lambda index: simulate_run(settings, index, folder), range(count))
    records = [r for done in progress(runs, "simulate", count, "run") for r in done]
    (folder / "records.json").write_text(json.dumps(records, indent=1), encoding="utf-8")
