"""What the names of files say: their order, and their format."""

from pathlib import Path

from natsort import natsort_keygen, ns

from stagewise.core.console import UserError

PARQUET = (".parquet", ".pq")
WORKBOOK = (".xlsx", ".xlsm")
# Formats of tables that are known, and that the user is asked to save as another.
UNREAD = (".xls", ".ods", ".numbers", ".feather", ".dta", ".sav", ".sas7bdat", ".rds")

_natural = natsort_keygen(alg=ns.FLOAT)


def natural_key(name: str) -> tuple[object, str]:
    """Sort `frame_2` before `frame_10`, and `t0.25` before `t0.5`."""
    return _natural(name), name


def refuse_delta(source: Path) -> None:
    if (source / "_delta_log").exists():
        raise UserError(f"{source}: is a Delta table, whose files hold deleted rows; export it")
