"""Type the columns, split the rows, and store them as the numbers that the model takes."""

from pathlib import Path

from stagewise import run
from stagewise.core import params
from stagewise.core.console import say
from stagewise.core.files import atomic_folder
from stagewise.tasks.table.convert import convert
from stagewise.tasks.table.ingest.columns import wanted_columns
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.table import open_table
from stagewise.tasks.table.rows import ROWS


def main() -> None:
    settings = params.load("convert", Convert)
    source = Path(settings.source)
    with (
        open_table(source, wanted_columns(settings), settings.dialect, settings.sheet) as table,
        atomic_folder(ROWS) as folder,
    ):
        summary = convert(table, settings, folder)
    say(f"convert: {summary} → {ROWS}")


if __name__ == "__main__":
    run(main)
