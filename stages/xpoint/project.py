"""What `stagewise init` needs to know of this task, beside pipeline.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.params import Section
from stages.xpoint import watching
from stages.xpoint.catalog import catalog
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
# The classes' own defaults stay what a params.yaml or a model file without these keys means.
DEFAULTS = {
    "patchify.size": None,
    "patchify.max_patches": 7200,
    "patchify.empty_ratio": 0.25,
    "model.denoising": 4,
    "model.winding": True,
    "model.heatmap_sigma": 1,
    "model.noise": 0.4,
    "model.noisy_share": 0.7,
    "model.correlated_share": 0.25,
    "train.batch_size": 8,
    "train.max_epochs": 3,
    "train.lr": 0.01,
}
HEADLINE = ("f1", "noisy.f1", "loss")  # the metrics that `make experiments` shows
PATH_PARAMETERS = ("convert.source", "label.points", "train.init_from")
DATA_LINK = watching.LINK  # through which a folder of the user's is read


def check_data(sections: Mapping[str, Any]) -> str:
    """Fail now, and not at the first `dvc repro`, if the user's data has no frames.

    Returns lines for .dvcignore.
    """
    source = Path(sections["convert"].source)
    if not source.is_dir():
        open_runs([source], sections["convert"])
        return ""
    runs = catalog([source], sections["convert"])
    return watching.other_series(source, [entry.path for _, run in runs for entry in run])
