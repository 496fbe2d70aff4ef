"""The `convert` section of params.yaml."""

import json
from typing import Annotated, Literal

from pydantic import Field

from stagewise.core.params import LocalPath
from stagewise.core.splits import Shares
from stagewise.io.text import Backslashes, Encoding, Header
from stagewise.tasks.table.rows import SIMULATED, Kind


class Convert(Shares):
    source: LocalPath = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A CSV, TSV, Parquet, JSON or xlsx file, or a folder of a table's parts.",
    )
    target: str = Field(
        "target",
        min_length=1,
        description="The column to predict: a category is classified, and a number regressed.",
    )
    types: dict[str, Kind] = Field(
        {},
        description="Overrides by column, such as {zip: category}: number, category, date, text "
        "or ignored.",
    )
    sheet: str | None = Field(None, description="The xlsx sheet; null is the first that fits.")
    header: Header = True
    backslashes: Backslashes = False
    encoding: Encoding = None
    missing: list[str] = Field([], description="More ways to write a missing value, such as -999.")
    not_missing: list[str] = Field(
        [], description="Categories that would count as missing in a text file, such as NA."
    )
    match_case: dict[str, bool] = Field(
        {},
        description="By column, whether Aa and AA are two categories, such as {genotype: true}. "
        "Otherwise the data decide.",
    )
    decimal: Literal["auto", "point", "comma"] = Field("auto", description="The decimal mark.")
    dates: Literal["auto", "day_first", "month_first"] = Field(
        "auto",
        description="Whether 01/02/2024 has its day or its month first; auto looks at the data.",
    )
    first_year: dict[str, Annotated[int, Field(ge=1000, le=9900)]] = Field(
        {},
        description="By column, the first of the hundred years that two digits stand for, such as "
        "{born: 1925}. Otherwise the data decide.",
    )
    max_categories: int = Field(
        1000, ge=1, description="Categories that a column keeps; rarer ones count as unseen."
    )
    valid: float = Field(0.15, gt=0, lt=1, description="Share of the rows for validation.")
    test: float = Field(0.15, gt=0, lt=1, description="Share of the rows for the test.")
    group: str | None = Field(
        None, description="Split by this column, such as a patient, so that none is in two splits."
    )
    time: str | None = Field(None, description="Split by this column, with the latest as the test.")
    split: str | None = Field(
        None, description="A column that says train, valid or test; null looks for one."
    )
    independent: list[str] = Field(
        [],
        description="Ids and dates that need not decide the split, as the rows to predict will be "
        "of the same ones as those in the table.",
    )
    group_twins: bool = Field(
        True, description="Keep rows with the same inputs on one side; false if they are no copies."
    )
    positive: str | None = Field(
        None, description="Of two classes, the one to be found; null is the rarer in train."
    )
    balance: float | None = Field(
        None, ge=1, description="Undersample train: no class keeps over this many times the rarest."
    )
    seed: int = Field(0, ge=0, description="Seed of the stratified split and of undersampling.")

    @property
    def named_columns(self) -> dict[str, str]:
        """Map each column that a parameter names to that parameter."""
        named = {}
        for key in ("target", "group", "time", "split"):
            named[getattr(self, key)] = f"convert.{key}"
        for key in ("types", "independent", "match_case", "first_year"):
            for name in getattr(self, key):
                named.setdefault(name, f"convert.{key}")
        return {name: parameter for name, parameter in named.items() if name}


def line_for_column(key: str, column: object, value: object) -> str:
    """Write the line of params.yaml that sets a parameter for one column."""
    return f"convert.{key}: {{{json.dumps(column, ensure_ascii=False)}: {value}}}"
