"""What the commands know of the tags task."""

from contextlib import redirect_stderr
from io import StringIO
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field

from stagewise.core.params import Section
from stagewise.core.spec import Preset, Sections, TaskSpec

TRIED_RECORDS = 20_000


class PredictFlags(Section):
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The lowest score of a tag to report.",
    )
    key: str | None = Field(
        None, description="Where a JSON object has its records, such as response.docs."
    )
    backslashes: bool = Field(False, description='In CSV, \\" stands for a quotation mark.')
    encoding: str | None = Field(None, description="That of a text file, such as cp1251.")


def sections() -> Sections:
    from stagewise.core.scores import Rivalled
    from stagewise.tasks.tags import augment, simulate, tokenize
    from stagewise.tasks.tags.ingest.settings import Convert

    return {
        "simulate": simulate.Simulate,
        "convert": Convert,
        "augment": augment.Augment,
        "tokenize": tokenize.Tokenize,
        "evaluate": Rivalled,
    }


def check_data(settings: Any) -> None:
    """Convert the first records on trial, so that a wrong name or a question shows at once."""
    from stagewise.io.text import Rejects
    from stagewise.tasks.tags.convert import outcomes, write_splits
    from stagewise.tasks.tags.ingest.settings import HINT
    from stagewise.tasks.tags.ingest.survey import survey_source

    survey = survey_source(settings)
    decided = outcomes(survey, Rejects(HINT, StringIO()))
    with TemporaryDirectory() as folder, redirect_stderr(StringIO()):  # convert will say it
        write_splits(Path(folder), islice(decided, TRIED_RECORDS), survey)


ENCODER = {
    "tokenize.encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "tokenize.max_tokens": 128,
    "model.dropout": 0.1,
    "model.backbone_lr": 0.1,
    "train.batch_size": 64,
    "train.max_epochs": 6,
    "train.max_steps": 400,
    "train.lr": 0.003,
    "train.weight_decay": 0.01,
}

SPEC = TaskSpec(
    predict=PredictFlags,
    sections=sections,
    check_data=check_data,
    presets={"encoder": Preset(ENCODER, extra="encoders")},
    headline=("valid_f1", "micro.f1"),
    path_parameters=("convert.source", "augment.prompt", "train.init_from"),
    search_space={
        "train.lr": "0.001..0.01:log",
        "train.weight_decay": "0.01..1:log",
        "model.dropout": "0..0.6",
    },
)
