"""What the commands know of the particles task."""

from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field

from stagewise.core.console import UserError, counted
from stagewise.core.params import Section
from stagewise.core.spec import Converter, Sections, TaskSpec, gpu_preset, if_few

FORMATS = ".npz, .h5, .lammpstrj, .gif, or .pvd for ParaView"
ENOUGH = 50  # trajectories of train, for a test with an interval


class PredictFlags(Section):
    steps: int | None = Field(
        None, ge=1, description="The frames to roll out, by default up to the trajectory's end."
    )
    trajectory: str | None = Field(None, description="Roll out only the trajectory of this name.")
    bounds: str | None = Field(None, description="The box of the input, as [[x0, x1], [y0, y1]].")


def recognises(source: Path) -> bool:
    from stagewise.tasks.particles.readers import holds_trajectories

    return holds_trajectories(source)


def convert(source: Path, destination: Path, _flags: object) -> str:
    from stagewise.tasks.particles.readers import read_trajectories
    from stagewise.tasks.particles.trajectories import write_hdf5

    return counted(write_hdf5(destination, read_trajectories(source)), "trajectory")


def check_out(out: Path | None) -> None:
    from stagewise.io.arrays import SUFFIXES
    from stagewise.tasks.particles.dumps import LAMMPS_SUFFIXES

    known = ".npz", ".gif", ".pvd", ".vtu", *SUFFIXES, *LAMMPS_SUFFIXES
    if out and out.suffix.lower() not in known:
        raise UserError(f"{out}: the suffix chooses the format; use {FORMATS}")


def sections() -> Sections:
    from stagewise.tasks.particles.convert import Convert
    from stagewise.tasks.particles.evaluation import Evaluate
    from stagewise.tasks.particles.simulate import Simulate

    return {"simulate": Simulate, "convert": Convert, "evaluate": Evaluate}


def check_data(settings: Any) -> str | None:
    """Fail if the user's data holds no trajectories."""
    from stagewise.tasks.particles.convert import source_files

    files = source_files(Path(settings.source))
    runs = files["train"].runs  # which are counted already, and slow to read
    read = sum(1 for _ in islice(files["train"].read(), 1 if runs else ENOUGH))
    return if_few(len(runs) if runs else read, "trajectory", ENOUGH)


GPU = {
    "model.latent": 128,
    "model.hidden_layers": 2,
    "train.batch_size": 16,
    "train.max_steps": 2000,
    "train.max_epochs": 100,
    "train.lr": 0.003,
}

SPEC = TaskSpec(
    predict=PredictFlags,
    convert=Converter("trajectories", convert, recognises=recognises),
    sections=sections,
    fold_stages=("convert",),
    check_data=check_data,
    check_out=check_out,
    validation_parameters=("model.architecture", "model.noise", "model.history"),
    presets={"gpu": gpu_preset(GPU)},
    search_space={
        "train.lr": "0.002..0.02:log",
        "train.batch_size": [2, 4, 8],
        "model.latent": [24, 32, 48],
        "model.steps": "3..6",
    },
)
