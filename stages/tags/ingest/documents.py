"""Documents, from the records of the user's JSON or CSV files."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from pydantic import Field, field_validator

from stages.console import UserError, listed
from stages.engine.splits import id_hash
from stages.formats.json.layout import LINE_SUFFIXES
from stages.formats.json.records import read_json
from stages.formats.text import delimited
from stages.formats.text.broken import BadRecord, Rejects
from stages.formats.text.decoding import PACKED_SUFFIXES, plain_name
from stages.params import Section

T = TypeVar("T")
Record = dict[str, Any]
SUFFIXES = (".json", *LINE_SUFFIXES, *delimited.SUFFIXES)
YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?=\D|\Z|[01]\d[0-3]\d\Z)")
NO_ID = re.compile(r"|nan|-?inf|n/?a|null|none|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, which JSON can spell and UTF-8 not


class Fields(Section):
    id: str = Field(
        "pmid",
        description="The field with a document's id; failing that, `id`, or the text's hash.",
    )
    text: list[str] = Field(
        ["title", "abstractText"],
        min_length=1,
        description="The fields with its text, a title first.",
    )
    labels: str = Field("meshMajor", description="The field with its tags.")
    separator: str = Field(";", min_length=1, description="The text that separates tags in a cell.")
    year: str = Field("year", description="The field with its year or date.")
    key: str | None = Field(
        None,
        description="Where a JSON object has its records, such as response.docs; null finds it.",
    )

    @field_validator("text", mode="before")
    @classmethod
    def _one_is_a_list(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names


class Document(NamedTuple):
    id: str
    text: str
    labels: list[str] | None  # None if nobody tagged it
    year: int | None

    def line(self) -> bytes:
        return msgspec.json.encode(self._asdict())


def data_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = [
        path
        for path in sorted(source.rglob("*"))
        if not any(part.startswith(".") for part in path.relative_to(source).parts)
        and path.suffix.lower() in (*SUFFIXES, *PACKED_SUFFIXES)
        and path.is_file()
        and plain_name(path).suffix in SUFFIXES
    ]
    if not files:
        raise UserError(f"{source}: holds no JSON, JSON Lines, CSV or TSV file")
    return files


def read_records(
    path: Path, fields: Fields, convert: Callable[[Record], T], rejects: Rejects
) -> Iterator[T]:
    def from_json(record: Any, _raw: bytes) -> T:
        if not isinstance(record, dict):
            raise BadRecord("the record is not an object with fields")
        return convert(record)

    if plain_name(path).suffix in delimited.SUFFIXES:
        names = ["id", fields.id, *fields.text, fields.labels, fields.year]
        return _from_columns(path, names, convert, rejects)
    return read_json(path, from_json, rejects, fields.key)


def _from_columns(
    path: Path, names: list[str], convert: Callable[[Record], T], rejects: Rejects
) -> Iterator[T]:
    """Read the rows below the line that has the most of `names`, in any case or spacing."""
    spelled = {delimited.letters(name): name for name in names}

    def likeness(cells: list[str]) -> int:
        return len(spelled.keys() & map(delimited.letters, cells))

    table = delimited.read_delimited(path, likeness, rejects)
    columns = [spelled.get(delimited.letters(cell), cell.strip()) for cell in table.header]
    if not likeness(table.header):
        start = table.separator.join(table.header)[:200]
        raise UserError(f"{path}: has none of the columns {listed(names, 8)}; it starts {start!r}")
    for name in (name for name in names if columns.count(name) > 1):
        raise UserError(f"{path}, line {table.line}: there are two columns named {name}")
    needed = delimited.named_width(columns)
    for line, cells, text in (row for row in table.rows if "".join(row[1]).strip()):
        try:
            if len(cells) < needed:
                raise BadRecord(delimited.miscounted(cells, columns))
            converted = convert({n: cell for n, cell in zip(columns, cells, strict=False) if n})
        except BadRecord as error:
            rejects.add(path, line, str(error), text)
        else:
            yield converted


def document(record: Record, fields: Fields) -> Document:
    name, text = id_and_text(record, fields)
    labels = _labels(record.get(fields.labels), fields)
    year = YEAR.search(str(record.get(fields.year)))
    return Document(name, text, labels, int(year[0]) if year else None)


def id_and_text(record: Record, fields: Fields) -> tuple[str, str]:
    text = "\n".join(filter(None, (_text(record.get(name), name) for name in fields.text)))
    for field in (fields.id, "id"):
        if not NO_ID.fullmatch(name := _text(record.get(field), field)):
            return name, text
    return f"{id_hash(text):016x}", text


def _text(value: object, field: str) -> str:
    if isinstance(value, str):
        return (value if value.isascii() else SURROGATE.sub("\ufffd", value)).strip()
    if isinstance(value, list):
        return " ".join(filter(None, (_text(part, field) for part in value)))
    if isinstance(value, dict):
        raise BadRecord(f"{field} holds an object, where text is expected")
    if value is None or value != value:  # pandas writes NaN for null
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _labels(value: object, fields: Fields) -> list[str] | None:
    if value is None or value != value:
        return None
    if isinstance(value, str):
        value = _as_list(value.strip()) if value.lstrip().startswith("[") else value
    if isinstance(value, str):
        value = value.split(fields.separator)
    names = (_text(it, fields.labels) for it in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(filter(None, names)))


def _as_list(text: str) -> object:
    """Read a list as JSON, Python or numpy spells it in a cell; otherwise return the text."""
    with_commas = re.sub(r"""(?<=['"])\s+(?=['"])""", ",", text)  # numpy prints none
    for parse, spelling in ((json.loads, text), (ast.literal_eval, with_commas)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(parse(spelling))
    return text
