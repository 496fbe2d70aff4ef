"""The convert stage's parameters, and a quick look at whether the source fits them."""

import re
from contextlib import redirect_stderr, suppress
from fnmatch import fnmatchcase
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from stages.console import UserError, listed, note, warn
from stages.engine.splits import SPLIT_NAMES, SPLITS, Shares, Split
from stages.formats.records import Record
from stages.formats.text.broken import BadRecord, Rejects
from stages.formats.text.decoding import plain_name
from stages.params import suggest
from stages.tags.corpus.paths import SIMULATED
from stages.tags.ingest.doubts import Tally, doubts, refuse_vectors, switch_like
from stages.tags.ingest.fields import Fields
from stages.tags.ingest.labels import labels_of
from stages.tags.ingest.records import data_files, read_records

SPLIT_NAME = re.compile(rf"(?:.*[-_.=])?({'|'.join(SPLIT_NAMES)})(?:[-_.]?\d.*)?")
REFORMATTED = re.compile(r"\d+[.,]0|\d[.,]\d+E\+\d+|\d{1,3}([,.\s]\d{3}){2,}|[\uff10-\uff19]+")
HINT = "convert.set_aside: true sets such records aside"
GLANCE = 1000  # records


class Source(Shares):
    source: str = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A JSON, CSV, TSV, Parquet or xlsx file, or a folder of them. Files named "
        "train, valid and test keep that split.",
    )


class Convert(Fields, Source):
    set_aside: bool = Field(False, description="Put broken records in a file, instead of stopping.")
    repeated_ids: Literal["first", "merge"] = Field(
        "first",
        description="Of records with one id, keep the first, or merge their tags, as for a row per "
        "document and tag.",
    )
    years: str | None = Field(
        None,
        pattern=r"^(\d{4}|\d{4}-|-\d{4}|\d{4}-\d{4})$",
        description="Keep only these years, such as 2016-2020 or 2016-.",
    )
    tags: list[str] = Field([], description="If any, keep only documents with one of these tags.")
    split: Literal["text", "hash", "year"] = Field(
        "text",
        description="Split by a hash of the text, which keeps copies together, by one of the id, "
        "or by year.",
    )
    valid: float = Field(0.1, gt=0, lt=1, description="Share for validation, unless split by year.")
    test: float = Field(0.1, gt=0, lt=1, description="Share for testing, unless split by year.")
    valid_from: int | None = Field(None, description="First year of validation, if split by year.")
    test_from: int | None = Field(None, description="First year of testing, if split by year.")

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.split != "year" and (self.valid_from or self.test_from):
            raise ValueError("valid_from and test_from need `split: year`")
        if self.vectors and not isinstance(self.labels, str):
            raise ValueError("vectors needs labels to name one field")
        if self.split == "year" and not 0 < (self.valid_from or 0) < (self.test_from or 0):
            raise ValueError("`split: year` needs valid_from, and a later test_from")
        return self

    @property
    def needs_year(self) -> bool:
        return bool(self.years) or self.split == "year"

    @property
    def kept_years(self) -> range | None:
        first, dash, last = (self.years or "").partition("-")
        years = range(int(first or 0), int((last if dash else first) or 9999) + 1)
        return years if self.years else None


def source_files(settings: Convert) -> dict[Path, Split | None]:
    """List the files with the splits that they name. Test is first, so it keeps a repeated id."""
    source = Path(settings.source)
    files = data_files(source)
    named = {
        path: SPLIT_NAMES[match[1]]
        for path in files
        for name in (*path.relative_to(source).parts[:-1], plain_name(path).stem)
        if (match := SPLIT_NAME.fullmatch(name.lower()))
    }
    if not source.is_dir() or "train" not in named.values():
        return dict.fromkeys(files)
    if settings.split == "year":
        raise UserError(f"{source}: its files name the split, so convert.split cannot be year")
    if others := [path.name for path in files if path not in named]:
        note(f"{source}: passed over {listed(others)}, which name no split")
    return dict(sorted(named.items(), key=lambda item: -SPLITS.index(item[1])))


def check_fields(path: Path, settings: Convert) -> list[Record]:
    """Look at the first records, so that a wrong name fails at once and not after the file."""
    rejects = Rejects(HINT, StringIO() if settings.set_aside else None)
    with redirect_stderr(StringIO()):  # the full reading will say it
        records = list(islice(read_records(path, settings, dict, rejects), GLANCE))
    held = list(dict.fromkeys(name for record in records for name in record))
    if not records:
        raise UserError(f"{path}: holds no records that can be read")
    wanted = {"text": settings.text}
    if settings.needs_year:
        wanted["year"] = [settings.year]
    for parameter, names in wanted.items():
        if not set(names) & set(held):
            raise UserError(
                f"{path}: has no field {' or '.join(names)} (convert.{parameter}), only "
                f"{listed(held, 12)}{suggest(names[-1], held)}"
            )
    _require_labels(path, records, held, settings)
    for name in (name for name in settings.text if name not in held):
        warn(f"{path}: its first records have no {name} (convert.text){suggest(name, held)}")
    if not {settings.id, "id"} & set(held):
        note(f"{path}: has no field {settings.id} (convert.id), so the text's hash is the id")
    ids = (it for record in records if isinstance(it := record.get(settings.id), str))
    if odd := next(filter(REFORMATTED.fullmatch, ids), None):
        warn(f"{path}: ids are taken as text, and {odd!r} looks like a reformatted number")
    refuse_vectors(path, records, settings)
    return records


def warn_of_tags(path: Path, records: list[Record], settings: Convert) -> None:
    """Say of the first records what convert will say of all."""
    with suppress(BadRecord):
        tally = Tally()
        tally.add([tags for it in records if (tags := labels_of(it, settings)) is not None])
        for doubt in doubts(tally, settings):
            warn(f"{path}: {doubt}")


def _require_labels(path: Path, records: list[Record], held: list[str], settings: Convert) -> None:
    for name in settings.label_fields:
        if name in held or ("*" in name and any(fnmatchcase(it, name) for it in held)):
            continue
        hint = suggest(name, held)
        if len(switches := switch_like(records)) > 1:
            hint = f"; for a column of 0 and 1 per tag, list them: [{listed(switches, 12)}]"
        raise UserError(
            f"{path}: has no field {name} (convert.labels), only {listed(held, 12)}{hint}"
        )
