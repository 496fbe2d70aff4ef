"""A table file as chunks of text cells, each indexed by its place in the file."""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet

from stages.console import UserError, counted, listed, note, warn
from stages.formats import delimited
from stages.formats.delimited import HEADER_WITHIN_LINES, letters
from stages.formats.jsonl import read_json
from stages.formats.text import plain_name

CHUNK_CELLS = 500_000


@dataclass(frozen=True)
class Cells:
    columns: list[str]
    chunks: Iterator[pd.DataFrame]
    place: str  # what the index counts
    separator: str | None = None  # if the file is text that a spreadsheet may have written


def read_cells(path: Path, wanted: Collection[str], sheet: str | None = None) -> Cells:
    """The header is the line with the most of the `wanted` names."""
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
    return _delimited(path, wanted)


def _delimited(path: Path, wanted: Collection[str]) -> Cells:
    lines = delimited.text_lines(path)
    first = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(first).strip() or "\0" in first[0]:
        raise UserError(f"{path}: is empty, or is not text")
    tries = delimited.header_candidates(first)
    line, separator, header = max(tries, key=lambda it: _likeness(it[2], wanted))

    def rows(line: int) -> Iterator[tuple[int, list[str]]]:
        rest = chain(first[line:], lines)
        for cells, taken in delimited.split_rows(rest, separator, len(header)):
            if cells is None:
                raise UserError(f"{path}, line {line + 1:,}: {delimited.BAD_QUOTES}")
            yield line + 1, cells
            line += len(taken)

    return _below(path, header, rows(line), "line", separator)


def _workbook(path: Path, wanted: Collection[str], sheet: str | None) -> Cells:
    path.open("rb").close()
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles, which do not matter here
            sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    except Exception as error:  # openpyxl passes on whatever zipfile and its XML parser raise
        raise UserError(f"{path}: cannot be read as xlsx ({error})") from None
    if sheet and sheet not in sheets:
        raise UserError(f"{path}: has no sheet {sheet!r}, only {listed(sheets, 8)}")
    grids = {
        name: _text(sheets[name]).to_numpy().tolist() for name in ([sheet] if sheet else sheets)
    }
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
        for batch in file.iter_batches(CHUNK_CELLS // max(len(names), 1) + 1):
            plain = [pa.nulls(len(it)) if "binary" in str(it.type) else it for it in batch]
            frame = _text(pa.table(plain, names).to_pandas(integer_object_nulls=True))
            yield frame.set_axis(frame.index + done + 1)
            done += len(frame)

    def explained(items: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        try:
            yield from items
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{path}: is a damaged Parquet file ({error})") from None

    path.open("rb").close()
    try:
        file = parquet.ParquetFile(path)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error})") from None
    names = _names(path, file.schema_arrow.names)
    return Cells(names, explained(chunks()), "row")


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
    """To a header: how many wanted names it has, and how many names at all."""
    names = {letters(cell) for cell in cells} - {""}
    return len(names & set(map(letters, wanted))), sum(not name.isdigit() for name in names)


def _below(
    path: Path,
    header: list[str],
    rows: Iterable[tuple[int, list[str]]],
    place: str,
    separator: str | None = None,
) -> Cells:
    """Without blank lines, remarks and the header's repeats."""
    names, width = _names(path, header), len(header)
    named = max((n for n, cell in enumerate(header, 1) if cell.strip()), default=0)

    def data() -> Iterator[tuple[int, list[str]]]:
        remarks, short = [], []
        for number, cells in rows:
            if cells == header or (len(cells) < max(named, 2) and not "".join(cells).strip()):
                continue
            if len(cells) < named and (cells[0].startswith("#") or len(cells) == 1):
                remarks.append(str(number))
            elif "".join(cells[width:]).strip():
                raise UserError(
                    f"{path}, {place} {number:,}: has {len(cells)} cells under {width} columns; a "
                    f"cell that holds {separator!r} needs quotation marks"
                )
            else:
                short += [str(number)] * (len(cells) < named)
                yield number, cells[:width] + [""] * (width - len(cells))
        if remarks:
            note(
                f"{path}: passed over {counted(len(remarks), 'remark')}: {place} {listed(remarks)}"
            )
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
    while some := dict(islice(rows, CHUNK_CELLS // max(len(names), 1) + 1)):
        yield pd.DataFrame(list(some.values()), list(some), names, dtype="str")


def _text(frame: Any) -> pd.DataFrame:
    return frame.astype("str").fillna("")
