"""A folder of parts as one table, as Spark, Dask and pandas write one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from zipfile import is_zipfile

import pandas as pd

from stages.console import UserError, listed, note
from stages.formats.files.names import natural_key
from stages.formats.records import JSON_SUFFIXES
from stages.formats.text import delimited
from stages.formats.text.decoding import plain_name
from stages.formats.typed import parquet, suffixes
from stages.table.ingest.readers import Cells

KINDS = {"Parquet": suffixes.PARQUET, "CSV": delimited.SUFFIXES, "JSON": JSON_SUFFIXES}
PER_PART = 10**12  # a row's index is its place in its part, plus this for each part before


def part_files(source: Path) -> list[Path]:
    """List a table's files. Names that start with `.` or `_` are the writer's own notes."""
    if not source.is_dir():
        return [source]
    suffixes.refuse_delta(source)
    below = (it for it in source.rglob("*") if it.is_file() and it.stat().st_size)
    files = [it for it in below if all(n[0] not in "._" for n in it.relative_to(source).parts)]
    files.sort(key=lambda it: [natural_key(name) for name in it.parts])
    suffix = {it: plain_name(it).suffix for it in files if not is_zipfile(it)}
    kinds = {kind: [it for it in suffix if suffix[it] in KINDS[kind]] for kind in KINDS}
    if kinds["Parquet"] and kinds["CSV"]:
        raise UserError(f"{source}: holds both Parquet and CSV files; name one, or part them")
    if not (chosen := next(filter(None, kinds.values()), None)):
        raise UserError(f"{source}: holds no Parquet, CSV or JSON parts; name the table's file")
    return chosen


def read_parts(folder: Path, read: Callable[[Path], Cells]) -> Cells:
    """Read the parts one after another. Folders such as `site=north` add a column."""
    files = part_files(folder)
    names = [path.relative_to(folder) for path in files]
    if others := sorted(
        {it.name for it in folder.glob("[!._]*.*")} - {it.parts[0] for it in names}
    ):
        note(f"{folder}: passed over {listed(others)}")
    first = read(files[0])
    is_json = first.place == "record"  # where a part leaves out the keys that it has no value for
    later = (name for path in files[1:] if is_json for name in read(path).columns)
    columns = list(dict.fromkeys([*first.columns, *later, *parquet.partition_of(names[0])]))

    def chunks() -> Iterator[pd.DataFrame]:
        for number, (path, name) in enumerate(zip(files, names, strict=True)):
            part, shared = read(path) if number else first, parquet.partition_of(name)
            if not is_json and (odd := sorted({*part.columns, *shared} ^ {*columns})):
                raise UserError(
                    f"{path}: only one of it and {names[0]} has {listed(odd)}; the parts of a "
                    "table must have the same columns"
                )
            for chunk in part.chunks:
                added = {key: shared.get(key, "") for key in columns if key not in chunk}
                yield chunk.assign(**added)[columns].set_axis(chunk.index + number * PER_PART)

    return replace(first, columns=columns, chunks=chunks(), parts=list(map(Path.as_posix, names)))
