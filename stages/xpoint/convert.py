"""Gather the source's frames in one HDF5 store, and its JSON records in JSON Lines."""

from pathlib import Path

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.core.files import transaction
from stagewise.io.json_records import write_lines
from stagewise.tasks.xpoint.convert import Convert, records_below, store_runs
from stagewise.tasks.xpoint.field.paths import FRAMES, RECORDS
from stagewise.tasks.xpoint.ingest.dvcignore import check_watched
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.readers.options import asking_for_parameters


def main() -> None:
    settings = params.load("convert", Convert)
    source = Path(settings.source)

    with asking_for_parameters(), transaction():
        runs = open_runs([source], settings)
        check_watched(source, runs)
        records = write_lines(RECORDS, records_below(source))
        stored = store_runs(runs, FRAMES)

    say(f"convert: {stored} → {FRAMES}; {counted(records, 'record')} → {RECORDS}")


if __name__ == "__main__":
    run(main)
