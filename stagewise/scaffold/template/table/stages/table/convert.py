"""Type the columns, split the rows, and store them as the numbers that the model takes."""

from stagewise import run, say
from stagewise.core import params
from stagewise.core.files import atomic_folder
from stagewise.tasks.table.convert import store_rows
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.leaks import refuse_leaks
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import open_source
from stagewise.tasks.table.ingest.splits import split_rows, with_split_column
from stagewise.tasks.table.rows import ROWS


def main() -> None:
    settings = params.load("convert", Convert)
    with open_source(settings) as table, atomic_folder(ROWS) as folder:
        columns = Columns(table, with_split_column(table, settings))
        split = split_rows(columns)
        refuse_leaks(columns, split)
        summary = store_rows(columns, split, folder)
    say(f"convert: {summary} → {ROWS}")


if __name__ == "__main__":
    run(main)
