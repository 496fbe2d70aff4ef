"""What `init` learns from a first look at the user's table."""

from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO

from stagewise.core.console import Question, UserError, note
from stagewise.core.splits import percent
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.leaks import refuse_leaks
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.splits import split_rows, with_split_column
from stagewise.tasks.table.ingest.table import find_column, open_source
from stagewise.tasks.table.rows import Kind, has_rare_class


def ask_early(settings: Convert) -> None:
    """Raise the first question that convert would ask. Its notes and other errors can wait."""
    with open_source(settings) as table, redirect_stderr(StringIO()):
        try:
            columns = Columns(table, with_split_column(table, settings))
            refuse_leaks(columns, split_rows(columns))
        except Question:
            raise
        except UserError:
            return


def main_metric(settings: Convert) -> str | None:
    """Choose a metric that a constant cannot win, if a class is rare."""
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


def _class_sizes(settings: Convert) -> Counter[str]:
    """Count the rows of each class. A target that is a number has none."""
    with open_source(settings) as table:
        target = find_column(table.path, table.columns, settings.target, "convert.target")
        # The inputs are ignored, so that a question about one of them does not hide the classes.
        types: dict[str, Kind] = {name: "ignored" for name in table.columns if name != target}
        for name, kind in settings.types.items():
            if find_column(table.path, table.columns, name, "convert.types") == target:
                types[target] = kind
        columns = Columns(table, settings.model_copy(update={"types": types}))
        if columns.kinds[target] != "category":
            return Counter()
        return Counter(columns.values(target).tolist())
