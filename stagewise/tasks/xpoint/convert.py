"""Gather the source's frames in one HDF5 store, and its JSON records in JSON Lines."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from stagewise.core import params
from stagewise.core.console import UserError, counted, note
from stagewise.io.json_records import as_written, read_json
from stagewise.io.json_text import Cursor
from stagewise.tasks.xpoint.field.frame import Run
from stagewise.tasks.xpoint.field.paths import SIMULATED
from stagewise.tasks.xpoint.field.store import write_store
from stagewise.tasks.xpoint.ingest.catalog import folders
from stagewise.tasks.xpoint.ingest.runs import each_frame, open_runs
from stagewise.tasks.xpoint.readers.options import Reading


class Source(params.Section):
    source: str = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A file, or a folder whose sub-folders are runs.",
    )


class Convert(Reading, Source):
    """The `convert` section. Pydantic lists the last base's fields first."""


def convert_frames(source: Path, store: Path, options: Reading) -> str:
    """Store the source's frames, and return what was stored, in words."""
    return store_runs(open_runs([source], options), store)


def store_runs(runs: list[Run], store: Path) -> str:
    write_store(store, each_frame(runs, "convert"))
    return f"{counted(sum(run.count for run in runs), 'frame')} of {counted(len(runs), 'run')}"


def records_below(source: Path) -> Iterator[bytes]:
    for _, files in folders(source) if source.is_dir() else ():
        for path in (path for path in files if path.suffix == ".json"):
            try:  # read once to check, so that none of a broken file's records get through
                deque(_listed_records(path), maxlen=0)
            except UserError as error:
                note(f"passed over {error}")
            else:
                yield from _listed_records(path)


def _listed_records(path: Path) -> Iterator[bytes]:
    """Read a JSON list of records. Any other JSON beside a simulation holds its settings."""
    if Cursor(path).peek() != "[":
        raise UserError(f"{path}: expected a JSON list of records, [{{…}}, {{…}}]")
    return read_json(path, as_written)
