"""What the commands know of the table task."""

from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from stagewise.core.console import Question, UserError, note
from stagewise.core.params import Section
from stagewise.core.spec import Sections, TaskSpec, gpu_preset, if_few
from stagewise.io.paths import PARQUET


class PredictFlags(Section):
    threshold: float | None = Field(
        None, ge=0, le=1, description="For two classes: the lowest probability of a positive row."
    )
    backslashes: bool = Field(False, description='In CSV, \\" stands for a quotation mark.')
    encoding: str | None = Field(None, description="That of a text file, such as cp1251.")
    decimal: Literal["point", "comma"] | None = Field(
        None, description="The decimal mark of 1,234 or 1.234, if it is not that of training."
    )
    dates: Literal["day_first", "month_first"] | None = Field(
        None, description="The order of 01/02/2024, if it is not that of training."
    )
    allow_unseen: bool = Field(
        False, description="Predict even if a column has mostly categories that training lacked."
    )
    allow_outside: bool = Field(
        False, description="Predict even if a column is all missing, or all far from training's."
    )
    interval: float | None = Field(
        None, gt=0, lt=1, description="For a number: add bounds that hold this share of the truths."
    )


def check_out(out: Path | None) -> None:
    if out and out.suffix.lower() not in ("", ".csv", *PARQUET):
        raise UserError(f"{out}: predictions are written as CSV or Parquet; name such a file")


def sections() -> Sections:
    from stagewise.core.scores import Rivalled
    from stagewise.tasks.table.ingest.options import Convert
    from stagewise.tasks.table.simulate import Simulate

    return {"simulate": Simulate, "convert": Convert, "evaluate": Rivalled}


def check_data(settings: Any) -> str | None:
    """Raise the first question that convert would ask. Its notes and later errors can wait."""
    from stagewise.tasks.table.ingest.columns import Columns
    from stagewise.tasks.table.ingest.leaks import refuse_leaks
    from stagewise.tasks.table.ingest.readers import open_source
    from stagewise.tasks.table.ingest.splits import split_rows, with_split_column

    with open_source(settings) as table, redirect_stderr(StringIO()):
        try:
            columns = Columns(table, with_split_column(table, settings))
            refuse_leaks(columns, split_rows(columns))
        except Question:
            raise
        except UserError:
            return None
        return if_few(len(table), "row", enough=5000)


def main_metric(settings: Any) -> str | None:
    """Choose a metric that a constant cannot win, if a class is rare."""
    from stagewise.core.splits import percent
    from stagewise.tasks.table.rows import has_rare_class

    sizes: Counter[str] = Counter()
    with redirect_stderr(StringIO()), suppress(UserError):  # convert will say it
        sizes = _class_sizes(settings)
    shares = [size / sizes.total() for size in sizes.values()]
    if len(shares) < 2 or not has_rare_class(shares):
        return None
    main = "average_precision" if len(shares) == 2 else "macro_f1"
    rarest, _ = sizes.most_common()[-1]
    note(
        f"{percent(min(shares))} of the rows have {settings.target} {rarest!r}, "
        f"and accuracy would hardly miss them; so evaluate.main is {main}"
    )
    return main


def _class_sizes(settings: Any) -> Counter[str]:
    """Count the rows of each class. A target that is a number has none."""
    from stagewise.tasks.table.ingest.columns import Columns
    from stagewise.tasks.table.ingest.readers import find_column, open_source

    with open_source(settings) as table:
        target = find_column(table.path, table.columns, settings.target, "convert.target")
        # The inputs are ignored, so that a question about one of them does not hide the classes.
        types = {name: "ignored" for name in table.columns if name != target}
        for name, kind in settings.types.items():
            if find_column(table.path, table.columns, name, "convert.types") == target:
                types[target] = kind
        columns = Columns(table, settings.model_copy(update={"types": types}))
        if columns.kinds[target] != "category":
            return Counter()
        return Counter(columns.values(target).tolist())


GPU = {
    "model.width": 512,
    "model.members": 32,
    "train.batch_size": 1024,
    "train.max_epochs": 200,
    "train.lr": 0.004,
    "runtime.workers": 0,  # rows take less time to gather than to send
}

SPEC = TaskSpec(
    predict=PredictFlags,
    sections=sections,
    fold_stages=("convert",),
    check_data=check_data,
    check_out=check_out,
    main_metric=main_metric,
    presets={"gpu": gpu_preset(GPU)},
    search_space={
        "train.lr": "0.002..0.03:log",
        "train.weight_decay": "0.005..0.5:log",
        "model.width": [64, 128, 192],
        "model.dropout": "0..0.4",
        "model.bins": [4, 16, 48, 128],
    },
)
