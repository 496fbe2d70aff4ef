"""What `stagewise init` needs to know of this task, beside pipeline.yaml."""

from collections.abc import Mapping
from typing import Any

from stages.params import Section
from stages.tags.augment import Augment
from stages.tags.settings import Model
from stages.tags.simulate import Simulate
from stages.tags.source import Convert, check_fields, source_files
from stages.tags.tokenize import Tokenize

SECTIONS: dict[str, type[Section]] = {
    "simulate": Simulate,
    "convert": Convert,
    "augment": Augment,
    "tokenize": Tokenize,
    "model": Model,
}
DEFAULTS = {
    "train.batch_size": 64,
    "train.max_epochs": 8,
    "train.lr": 0.002,
    # The loss turns up again epochs before F1 stops rising.
    "train.early_stopping": "valid_f1",
    "train.checkpoints": "valid_f1",
    "train.weight_decay": 0.2,
}
HEADLINE = ("micro.f1", "macro.f1", "loss")  # the metrics that `make experiments` shows
PATH_PARAMETERS = ("convert.source", "augment.prompt", "train.init_from")


def check_data(sections: Mapping[str, Any]) -> None:
    """Fail now, and not at the first `dvc repro`, if the user's data lacks the fields."""
    for path in source_files(sections["convert"]):
        check_fields(path, sections["convert"])
