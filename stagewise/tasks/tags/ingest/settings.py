"""The convert stage's parameters. Those in `Fields` travel with a model, for predict."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise.core.params import LocalPath, Section
from stagewise.core.splits import Shares, Split
from stagewise.io.text import Backslashes, Dialect, Encoding, Header
from stagewise.tasks.tags.corpus import SIMULATED

AUTO = "auto"  # in place of a field's name
NEEDED = "needed"  # stored beside the fields: those of the text that no training record lacked
SET_ASIDE_HINT = "convert.set_aside: true sets such records aside"


class Fields(Section):
    """Which fields of the user's records hold what, and how they are written."""

    id: str | None = Field(
        AUTO,
        description="The field with a document's id; failing that, `id`, or the text's hash. "
        "With null, a text is one document.",
    )
    text: list[str] = Field(
        [AUTO],
        min_length=1,
        description="The fields with its text, a title first; auto finds `text`, or BioASQ's.",
    )
    labels: str | list[str] = Field(
        AUTO,
        min_length=1,
        description="The field with its tags, or a list of fields that each say 0 or 1 for one "
        "tag, where * matches any letters; auto finds `label`, `labels`, `tags`, or BioASQ's.",
    )
    separator: str | None = Field(
        None, min_length=1, description="The text that separates tags in a cell; null finds it."
    )
    vectors: bool | list[str] | None = Field(
        None,
        description="For tags as a vector of 0 and 1: true numbers them from 0, and a list names "
        "them. false says that lists of numbers are tags.",
    )
    missing: list[str] = Field(
        [], description="More ways to say that nobody tagged a document, such as None."
    )
    not_missing: list[str] = Field(
        [], description="Tags that look like something else, such as NA or -1."
    )
    year: str = Field("year", description="The field with its year or date.")
    key: str | None = Field(
        None,
        description="Where a JSON object has its records, such as response.docs; null finds it.",
    )
    header: Header = True
    backslashes: Backslashes = False
    encoding: Encoding = None

    @field_validator("text", mode="before")
    @classmethod
    def _one_is_a_list(cls, names: object) -> object:
        return [names] if isinstance(names, str | int) else names

    @field_validator("labels")
    @classmethod
    def _a_pattern_is_a_list(cls, names: str | list[str]) -> str | list[str]:
        return [names] if isinstance(names, str) and "*" in names else names

    @property
    def label_fields(self) -> list[str]:
        return [self.labels] if isinstance(self.labels, str) else self.labels

    @property
    def tag_column(self) -> str | None:
        """Name the one field with the tags themselves, unless they come as 0 and 1."""
        return self.labels if isinstance(self.labels, str) and not self.vectors else None

    @property
    def names(self) -> list[str]:
        """List the names that a header is known by."""
        names = ["id", self.id or "id", *self.text, *self.label_fields, self.year]
        return list(dict.fromkeys(names))

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.header, self.backslashes, self.label_fields, encoding=self.encoding)


class Source(Shares):  # a class of its own, so that it comes first in params.yaml
    source: LocalPath = Field(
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
        "text", description="Split by a hash of the text, by one of the id, or by year."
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
        if not self.years:
            return None
        first, dash, last = self.years.partition("-")
        if not dash:
            last = first
        return range(int(first or 0), int(last or 9999) + 1)

    def split_of_year(self, year: int) -> Split:
        if self.test_from and year >= self.test_from:
            return "test"
        return "valid" if self.valid_from and year >= self.valid_from else "train"
