"""What `init` sets after a look at the target."""

from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import pandas as pd

from stages.console import UserError, note
from stages.engine.splits import percent
from stages.table.dataset.encoding import Column
from stages.table.dataset.rows import has_rare_class
from stages.table.ingest.columns import wanted_columns
from stages.table.ingest.kinds import guess_kind, missing_in
from stages.table.ingest.options import Convert
from stages.table.ingest.table import checked_cells, find_column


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
    table = checked_cells(source, wanted_columns(settings), settings.dialect, settings.sheet)
    name = find_column(source, table.columns, settings.target, "convert.target")
    cells = pd.concat([pd.Series(dtype="str"), *(it[name].str.strip() for it in table.chunks)])
    given = {find_column(source, table.columns, n, ""): it for n, it in settings.types.items()}
    stated, missing = table.stated.get(name), missing_in(table, name, settings)
    if (given.get(name) or guess_kind(cells, stated, missing, is_target=True)[0]) != "category":
        return Counter()
    return Counter(filter(None, Column(name, "category").values(cells, missing).tolist()))
