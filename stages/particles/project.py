"""What `stagewise init` needs to know of this task, beside pipeline.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.params import Section
from stages.particles.reading import read_trajectories
from stages.particles.settings import Evaluate, Model
from stages.particles.simulate import Simulate
from stages.particles.source import Convert, source_files

SECTIONS: dict[str, type[Section]] = {
    "simulate": Simulate,
    "convert": Convert,
    "model": Model,
    "evaluate": Evaluate,
}
DEFAULTS = {"train.batch_size": 4, "train.max_epochs": 3, "train.lr": 0.003}
HEADLINE = ("rollout_mse", "one_step_mse", "loss")  # the metrics that `make experiments` shows
PATH_PARAMETERS = ("convert.source", "train.init_from")


def check_data(sections: Mapping[str, Any]) -> None:
    """Fail now, and not at the first `dvc repro`, if the user's data holds no trajectories."""
    next(read_trajectories(source_files(Path(sections["convert"].source))["train"]))
