"""A DataFrame's own names and types, set beside those of the table that a model learned from."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stagewise.core.console import Question, UserError, listed
from stagewise.io.text import Dialect
from stagewise.tasks.table.commands.reading import NEEDED_AS
from stagewise.tasks.table.dataset.cells import label
from stagewise.tasks.table.ingest.readers import read_frame
from stagewise.tasks.table.ingest.table import find_column

IN_MEMORY = Path("the DataFrame")
BOOLEANS = {"false": "0", "true": "1"}
TIME = re.compile(r"\d{4}-\d\d-\d\d|-?\d+ days?")
LIKE_MISSING = {"none", "na", "n/a", "null"}  # to pandas' readers


def as_trained(frame: pd.DataFrame, facts: Mapping[str, Any], dialect: Dialect) -> pd.DataFrame:
    """Name the columns, those in the index too, and spell the categories as in training."""
    if facts.get("header", True) is not True and list(frame) == list(range(frame.shape[1])):
        frame = frame.set_axis(dialect.names(IN_MEMORY, frame.shape[1]), axis=1)
    wanted = {column["name"] for column in facts["columns"]} - {*frame.columns}
    frame = frame.reset_index([name for name in frame.index.names if name in wanted])
    frame = frame.set_axis(names := read_frame(IN_MEMORY, frame).columns, axis=1)
    for column in facts["columns"] if len(frame) else ():
        name = find_column(IN_MEMORY, names, column["name"], NEEDED_AS)
        if column["categories"]:
            _refuse_lost_words(frame[name], column["categories"])
            if not isinstance(frame[name].dtype, pd.StringDtype):
                frame[name] = _respelled(frame[name], column["categories"])
        elif frame[name].dtype.name in ("object", "category"):
            frame[name] = list(map(_unmistakable, frame[name]))
    return frame


def typed_classes(classes: list[str], target: pd.Series | None) -> list[Any]:
    """Give the classes as numbers or booleans, if that is what they spell and the target holds."""
    if target is None or target.infer_objects().to_numpy().dtype.kind in "biuf":
        with suppress(ValueError):
            values = [json.loads(name.lower()) for name in classes]
            if all(isinstance(it, int | float) for it in values):
                return values
    return classes


def _refuse_lost_words(values: pd.Series, categories: Sequence[str]) -> None:
    words = LIKE_MISSING.intersection(map(str.casefold, categories))
    if words and values.hasnans and (lost := words - {label(str(it)) for it in values.dropna()}):
        raise Question(
            f"{IN_MEMORY}: {values.name} has missing values, and never the trained category "
            f"{min(lost)!r}, which pandas reads as missing",
            {
                "if pandas took that category for missing": "read with keep_default_na=False",
                "if the values are missing": 'fillna("") on that column',
            },
        )


def _unmistakable(value: Any) -> str:
    """Write a cell of mixed types as text, in which the number 1.234 cannot be a thousand."""
    if isinstance(value, float | np.floating | Decimal) and float(value) % 1 > 0:
        return f"{float(value):.17e}"
    return "" if pd.isna(value) is True else str(value)


def _respelled(values: pd.Series, categories: Sequence[str]) -> list[str]:
    """Give a number the category that pandas would have read it from, as 501 is from 00501."""
    spellings = defaultdict[object, list[str]](list)
    for category in categories:
        text = BOOLEANS.get(category, category)
        for time in (pd.Timestamp, pd.Timedelta) if TIME.match(text) else ():
            with suppress(ValueError):
                spellings[time(text.upper() if "day" not in text else text)].append(category)
        with suppress(ValueError), np.errstate(over="ignore"):
            number = int(text) if text.isdecimal() else float(text)
            for held in {number, float(np.float32(number)) if number % 1 else number}:
                spellings[held].append(category)

    def spelled(value: Any) -> str:
        own = (
            spellings.get(value, ())
            if isinstance(value, Real | np.bool_ | pd.Timestamp | pd.Timedelta)
            else ()
        )
        if len(own) > 1:
            raise UserError(
                f"{IN_MEMORY}: {values.name} holds {value}, which may be any of the "
                f"categories {listed(own)}; read that column as text, with dtype=str"
            )
        return own[0] if own else "" if pd.isna(value) is True else str(value)

    return list(map(spelled, values))
