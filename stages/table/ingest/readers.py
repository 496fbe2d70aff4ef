"""A table file as chunks of text cells, each indexed by its place in the file."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet

from stages.console import UserError, counted, explaining, listed, note, warn
from stages.formats.json.records import read_json
from stages.formats.text.decoding import plain_name
from stages.formats.text.delimited import HEADER_WITHIN_LINES, letters, named_width, read_delimited

CHUNK_CELLS = 500_000
FEWEST_ROWS = 1000  # in a chunk, as each of its columns has a cost of its own


@dataclass(frozen=True)
class Cells:
    columns: list[str]
    chunks: Iterator[pd.DataFrame]
    place: str  # what the index counts
    separator: str | None = None  # if the file is text that a spreadsheet may have written


def read_cells(path: Path, wanted: Collection[str], sheet: str | None = None) -> Cells:
    """Open a table by its suffix. The header is the line with the most of the `wanted` names."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; name the table's file")
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(path, wanted, sheet)
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path}: save it as xlsx or CSV")
    if sheet:
        raise UserError(f"{path}: is no xlsx file, so it has no sheet {sheet!r} (convert.sheet)")
    if suffix in (".parquet", ".pq"):
        return _parquet(path)
    if plain_name(path).suffix in (".jsonl", ".ndjson", ".json"):
        return _records(path, wanted)
    text = read_delimited(path, lambda cells: _likeness(cells, wanted))
    return _below(path, text.header, (row[:2] for row in text.rows), "line", text.separator)


def rows_at_once(columns: Sequence[str]) -> int:
    return max(CHUNK_CELLS // max(len(columns), 1) + 1, FEWEST_ROWS)


def _workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Cells:
    path.open("rb").close()
    # openpyxl passes on whatever zipfile and its XML parser raise, and warns of styles.
    with explaining(path, "cannot be read as xlsx", Exception), catch_warnings(action="ignore"):
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    if sheet and sheet not in sheets:
        raise UserError(f"{path}: has no sheet {sheet!r}, only {listed(sheets, 8)}")
    grids = {it: _text(sheets[it]).to_numpy().tolist() for it in ([sheet] if sheet else sheets)}
    headers = {
        name: max(enumerate(grid[:HEADER_WITHIN_LINES], 1), key=lambda it: _likeness(it[1], wanted))
        for name, grid in grids.items()
        if grid
    }
    if not headers:
        raise UserError(f"{path}: is empty")
    likeness = {name: _likeness(header, wanted) for name, (_, header) in headers.items()}
    name = max(headers, key=lambda it: (likeness[it][0], likeness[it][1] > 1))  # the first such
    if len(headers) > 1:
        note(f"{path}: the sheet {name!r} is read, and no other")
    row, header = headers[name]
    return _below(path, header, enumerate(grids[name][row:], row + 1), "row")


def _parquet(path: Path) -> Cells:
    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        with explaining(path, "is a damaged Parquet file", pa.ArrowException, OSError, ValueError):
            for batch in file.iter_batches(rows_at_once(names)):
                plain = [pa.nulls(len(it)) if "binary" in str(it.type) else it for it in batch]
                frame = _text(pa.table(plain, names).to_pandas(integer_object_nulls=True))
                yield frame.set_axis(frame.index + done + 1)
                done += len(frame)

    path.open("rb").close()
    with explaining(path, "cannot be read as Parquet", pa.ArrowException, OSError):
        file = parquet.ParquetFile(path)
    names = _names(path, file.schema_arrow.names)
    return Cells(names, chunks(), "row")


def _records(path: Path, wanted: Collection[str]) -> Cells:
    def cell(value: object) -> str:
        return "" if value is None else value if isinstance(value, str) else json.dumps(value)

    keys = list(dict.fromkeys(chain.from_iterable(read_json(path, lambda it, _: [*it]))))
    absent = [name for name in wanted if letters(name) not in map(letters, keys)]
    if 0 < len(absent) < len(wanted):  # JSON may write a missing cell by leaving out its key
        warn(f"{path}: no record has {listed(absent)}, which is taken as missing")
        keys += absent
    rows = read_json(path, lambda record, _: [cell(record.get(key)) for key in keys])
    names = _names(path, keys)
    return Cells(names, _chunked(enumerate(rows, 1), names), "record")


def _likeness(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """Score a line as a header: by how many wanted names it has, then by how many at all."""
    names = {letters(cell) for cell in cells} - {""}
    return len(names & set(map(letters, wanted))), sum(not name.isdigit() for name in names)


def _below(
    path: Path,
    header: list[str],
    rows: Iterable[tuple[int, list[str]]],
    place: str,
    separator: str | None = None,
) -> Cells:
    """Gather the rows below the header, without blank lines, remarks and the header's repeats."""
    names, width, named = _names(path, header), len(header), named_width(header)

    def data() -> Iterator[tuple[int, list[str]]]:
        remarks, short = [], []
        for number, cells in rows:
            if cells == header or (len(cells) < max(named, 2) and not "".join(cells).strip()):
                continue
            if len(cells) < named and (cells[0].startswith("#") or len(cells) == 1):
                remarks.append(str(number))
            else:
                short += [str(number)] * (len(cells) < named)
                yield number, cells[:width] + [""] * (width - len(cells))
        if remarks:
            passed = counted(len(remarks), "remark")
            note(f"{path}: passed over {passed}: {place} {listed(remarks)}")
        if short:
            warn(f"{path}: too few cells in {place} {listed(short)}; the last count as missing")

    return Cells(names, _chunked(data(), names), place, separator)


def _names(path: Path, header: Sequence[str]) -> list[str]:
    names = [" ".join(cell.split()) or f"unnamed {n}" for n, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{path}: there are two columns named {twice!r}; rename one")
    return names


def _chunked(rows: Iterator[tuple[int, list[str]]], names: list[str]) -> Iterator[pd.DataFrame]:
    while some := dict(islice(rows, rows_at_once(names))):
        yield pd.DataFrame(list(some.values()), list(some), names, dtype="str")


def _text(frame: Any) -> pd.DataFrame:
    return frame.astype("str").fillna("")
