"""What `init` sets after a look at the target."""

from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

from stagewise.core.console import Question, UserError, note
from stagewise.core.splits import percent
from stagewise.tasks.table.ingest.columns import Columns, wanted_columns
from stagewise.tasks.table.ingest.leaks import refuse_leaks
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.splits import split_rows, with_split_column
from stagewise.tasks.table.ingest.table import find_column, open_table
from stagewise.tasks.table.rows import Kind, has_rare_class


def main_metric(settings: Convert) -> str | None:
    """Choose a metric that a constant cannot win, if a class is rare."""
    counts: Counter[str] = Counter()
    with redirect_stderr(StringIO()), suppress(UserError):  # convert will say it
        counts = _class_sizes(settings)
    shares = [count / counts.total() for _, count in counts.most_common()]
    if len(shares) < 2 or not has_rare_class(shares):
        return None
    main = "average_precision" if len(shares) == 2 else "macro_f1"
    rarest, _ = counts.most_common()[-1]
    note(
        f"{percent(shares[-1])} of the rows have {settings.target} {rarest!r}, "
        f"and accuracy would hardly miss them; so evaluate.main is {main}"
    )
    return main


def _class_sizes(settings: Convert) -> Counter[str]:
    source = Path(settings.source)
    with open_table(source, wanted_columns(settings), settings.dialect, settings.sheet) as table:
        target = find_column(source, table.columns, settings.target, "convert.target")
        # The inputs are ignored, so that a question about one of them does not hide the classes.
        types: dict[str, Kind] = {name: "ignored" for name in table.columns if name != target}
        for name, kind in settings.types.items():
            if find_column(source, table.columns, name, "convert.types") == target:
                types[target] = kind
        columns = Columns(table, settings.model_copy(update={"types": types}))
        return Counter(
            columns.values(target).tolist() if columns.kinds[target] == "category" else ()
        )


def ask_early(settings: Convert) -> None:
    """Raise the first question that convert would ask. Its notes and other errors can wait."""
    source = Path(settings.source)
    with (
        open_table(source, wanted_columns(settings), settings.dialect, settings.sheet) as table,
        redirect_stderr(StringIO()),
    ):
        try:
            columns = Columns(table, with_split_column(table, settings))
            refuse_leaks(columns, split_rows(columns))
        except Question:
            raise
        except UserError:
            return
