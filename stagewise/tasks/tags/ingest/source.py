"""The convert stage's parameters, and the files that they name."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from stagewise.core.console import UserError, listed, note
from stagewise.core.splits import SPLITS, Shares, Split
from stagewise.io.split_files import file_split, split_sheets
from stagewise.tasks.tags.corpus.paths import SIMULATED
from stagewise.tasks.tags.ingest.fields import Fields
from stagewise.tasks.tags.ingest.records import data_files

HINT = "convert.set_aside: true sets such records aside"


class Source(Shares):
    source: str = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A JSON, CSV, TSV, Parquet or xlsx file, or a folder of them. Files named "
        "train, valid and test keep that split.",
    )


class Convert(Fields, Source):
    set_aside: bool = Field(False, description="Put broken records in a file, instead of stopping.")
    repeated_ids: Literal["auto", "merge", "first"] = Field(
        "auto",
        description="merge joins the tags of records with one id and one text; auto also asks if "
        "texts repeat under other ids; first keeps only the first record of an id.",
    )
    years: str | None = Field(
        None,
        pattern=r"^(\d{4}|\d{4}-|-\d{4}|\d{4}-\d{4})$",
        description="Keep only these years, such as 2016-2020 or 2016-.",
    )
    tags: list[str] = Field([], description="If any, keep only documents with one of these tags.")
    split: Literal["text", "hash", "year"] = Field(
        "text",
        description="Split by a hash of the text, by one of the id, or by year.",
    )
    near_twins: bool = Field(
        True, description="Keep texts that differ in a few words on one side, as copies are kept."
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
    if not source.is_dir():
        if titles := split_sheets(source):
            raise UserError(
                f"{source}: its sheets {listed(titles)} name a split, and only one is read; save "
                "each as a file of that name in a folder, and give the folder as convert.source"
            )
        return {source: None}
    named = {path: split for path in files if (split := file_split(source, path))}
    if "train" not in named.values():
        if len(named) in (0, len(files)) or settings.split == "year":
            return dict.fromkeys(files)
        named = {path: named.get(path, "train") for path in files}
    if settings.split == "year":
        raise UserError(f"{source}: its files name the split, so convert.split cannot be year")
    if others := [path.name for path in files if path not in named]:
        note(f"{source}: passed over {listed(others)}, which name no split")
    return dict(sorted(named.items(), key=lambda item: -SPLITS.index(item[1])))
