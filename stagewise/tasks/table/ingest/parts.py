"""Parts as one table: a folder as Spark, Dask and pandas write one, or a workbook's sheets."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from zipfile import is_zipfile

import pandas as pd

from stagewise.core.console import UserError, listed, note
from stagewise.io import delimited, parquet, paths as suffixes
from stagewise.io.paths import natural_key
from stagewise.io.records import JSON_SUFFIXES, Reading
from stagewise.io.split_files import file_split, with_other_splits
from stagewise.io.text import letters, plain_name
from stagewise.tasks.table.ingest.readers import Cells, read_file

KINDS = {"Parquet": suffixes.PARQUET, "CSV": delimited.SUFFIXES, "JSON": JSON_SUFFIXES}
SUBMISSION = re.compile(r"(?i)(sample|gender).?submission|submission\.")  # as Kaggle has one
PER_PART = 10**12  # a row's index is its place in its part, plus this for each part before


def part_files(source: Path) -> list[Path]:
    """List a table's files. Names that start with `.` or `_` are the writer's own notes."""
    if not source.is_dir():
        return [source]
    suffixes.refuse_delta(source)
    below = (it for it in source.rglob("*") if it.is_file() and it.stat().st_size)
    files = [it for it in below if all(n[0] not in "._" for n in it.relative_to(source).parts)]
    files = [it for it in files if not SUBMISSION.match(it.name)] or files
    files.sort(key=lambda it: [natural_key(name) for name in it.parts])
    suffix = {it: plain_name(it).suffix for it in files if not is_zipfile(it)}
    kinds = {kind: [it for it in suffix if suffix[it] in KINDS[kind]] for kind in KINDS}
    chosen = with_other_splits(source, next(filter(None, kinds.values()), []), files)
    if not {*kinds["CSV"]} <= {*chosen}:
        raise UserError(f"{source}: holds both Parquet and CSV files; name one, or part them")
    if not chosen:
        raise UserError(f"{source}: holds no Parquet, CSV or JSON parts; name the table's file")
    return chosen


def read_folder(folder: Path, reading: Reading) -> Cells:
    names = [path.relative_to(folder) for path in part_files(folder)]
    if others := sorted(
        {it.name for it in folder.glob("[!._]*.*")} - {it.parts[0] for it in names}
    ):
        note(f"{folder}: passed over {listed(others)}")
    parts = {name.as_posix(): partial(read_file, folder / name, reading) for name in names}
    return _joined(folder, parts, reading.classes)


def read_sheets(path: Path, titles: list[str], reading: Reading) -> Cells:
    parts = {title: partial(read_file, path, replace(reading, sheet=title)) for title in titles}
    return _joined(path, parts, reading.classes)


def _joined(source: Path, parts: Mapping[str, Callable[[], Cells]], target: str | None) -> Cells:
    """Read the parts one after another. Folders such as `site=north` add a column."""
    held_out = [name for name in parts if file_split(source, source / name) in ("valid", "test")]
    lead = min(parts, key=held_out.__contains__)
    first = parts[lead]()
    if target and letters(target) in map(letters, first.columns):
        inputs = {name for name in first.columns if letters(name) != letters(target)}
        with redirect_stderr(StringIO()):  # the full reading will say it
            unlabelled = [name for name in held_out if inputs.issuperset(parts[name]().columns)]
        if unlabelled:
            note(f"{source}: passed over {listed(unlabelled)}, with no column {target} to score by")
            parts = {name: read for name, read in parts.items() if name not in unlabelled}
    is_json = first.place == "record"  # where a part leaves out the keys that it has no value for
    later = (key for name in parts if is_json and name != lead for key in parts[name]().columns)
    columns = list(dict.fromkeys([*first.columns, *later, *parquet.partition_of(Path(lead))]))

    def chunks() -> Iterator[pd.DataFrame]:
        for number, (name, read) in enumerate(parts.items()):
            part, shared = first if name == lead else read(), parquet.partition_of(Path(name))
            odd = sorted({*part.columns, *shared} ^ {*columns})
            if odd and not (is_json and part.place == "record"):
                raise UserError(
                    f"{source / name}: only one of it and {lead} has {listed(odd)}; the parts of "
                    "a table must have the same columns, so mend it or move it away"
                )
            for chunk in part.chunks:
                added = {key: shared.get(key, "") for key in columns if key not in chunk}
                yield chunk.assign(**added)[columns].set_axis(chunk.index + number * PER_PART)

    return replace(first, columns=columns, chunks=chunks(), parts=list(parts))
