"""What `stagewise init` needs to know of this task, beside pipeline.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.params import Section
from stages.xpoint.convert import Convert
from stages.xpoint.label import Label
from stages.xpoint.patchify import Patchify
from stages.xpoint.runs import open_runs
from stages.xpoint.scoring import Evaluate
from stages.xpoint.settings import Model
from stages.xpoint.simulate import Simulate

SECTIONS: dict[str, type[Section]] = {
    "simulate": Simulate,
    "convert": Convert,
    "label": Label,
    "patchify": Patchify,
    "model": Model,
    "evaluate": Evaluate,
}
DEFAULTS: dict[str, Any] = {}  # where this task's differ from the trainer's
HEADLINE = ("f1", "noisy.f1", "loss")  # the metrics that `make experiments` shows
PATH_PARAMETERS = ("convert.source", "label.points", "train.init_from")


def check_data(sections: Mapping[str, Any]) -> None:
    """Fail now, and not at the first `dvc repro`, if the user's data has no frames."""
    open_runs([Path(sections["convert"].source)], sections["convert"])
