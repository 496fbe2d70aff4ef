"""Telling typed tables by their names, apart from their readers, which are slow to import."""

from pathlib import Path

from stages.console import UserError

PARQUET = (".parquet", ".pq")
WORKBOOK = (".xlsx", ".xlsm")
UNREAD = (".xls", ".ods", ".numbers", ".feather", ".dta", ".sav", ".sas7bdat", ".rds")


def refuse_delta(source: Path) -> None:
    if (source / "_delta_log").exists():
        raise UserError(f"{source}: is a Delta table, whose files hold deleted rows; export it")
