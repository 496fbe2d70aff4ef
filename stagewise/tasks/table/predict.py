"""Each row of new tables, with the model's answer after its own cells."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from decimal import Decimal
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stagewise.core.console import Question, UserError, counted, listed, refuse_flags, say
from stagewise.core.files import refuse_overwrite
from stagewise.core.flags import parse_flags, parse_options
from stagewise.core.task import Request
from stagewise.io.tables import save_table
from stagewise.io.text import CODE_PAGE, Dialect
from stagewise.tasks.table.batches import outputs_of
from stagewise.tasks.table.cells import label
from stagewise.tasks.table.encoding import Column, encode
from stagewise.tasks.table.ingest.readers import part_files, read_frame
from stagewise.tasks.table.ingest.table import Table, copied_table, find_column, open_table
from stagewise.tasks.table.new_rows import NEEDED_AS, columns_for
from stagewise.tasks.table.objectives import Classes
from stagewise.tasks.table.spec import PredictFlags

BATCH_ROWS = 256

Facts = Mapping[str, Any]
Answered = Iterator[tuple[dict[str, pd.Series], list[list[Any]]]]  # cells by column; answers by row


def predict(model: nn.Module, facts: Facts, request: Request) -> None:
    request.accept("a table", *PredictFlags.model_fields)
    flags = parse_flags(PredictFlags, request.options, "a table")
    refuse_overwrite((file for path in request.inputs for file in part_files(path)), request.out)
    threshold = _threshold(facts, flags.threshold)
    request.require_csv()
    wanted = {column["name"]: NEEDED_AS for column in facts["columns"]}
    dialect = _dialect(
        facts,
        request.options.get("backslashes", facts.get("backslashes", False)),
        flags.encoding,
    )
    with ExitStack() as stack:
        tables = [stack.enter_context(open_table(path, wanted, dialect)) for path in request.inputs]
        own = [columns_for(table, facts, flags) for table in tables]
        names = list(dict.fromkeys(name for table in tables for name in table.columns))

        def rows(table: Table, columns: list[Column]) -> Iterator[list[object]]:
            for chunk, answers in _answered(model, facts, table, columns, threshold):
                cells = pd.DataFrame(chunk).reindex(columns=names, fill_value="")
                yield from map(list.__add__, cells.to_numpy().tolist(), answers)

        every_row = chain.from_iterable(map(rows, tables, own))
        save_table(request.out, names + _added(facts, names), every_row)
    total = counted(sum(map(len, tables)), "row")
    say(f"predict: {total}{f' → {request.out}' if request.out else ''}")


def answer(
    model: nn.Module, facts: Facts, data: Sequence[Any], options: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the DataFrame as it is, with the columns that the command adds."""
    refuse_flags(options.keys() - {"threshold", "decimal", "dates", "allow_unseen"}, "a DataFrame")
    flags = parse_options(PredictFlags, options)
    threshold = _threshold(facts, flags.threshold)
    if len(data) != 1 or not isinstance(frame := data[0], pd.DataFrame):
        raise UserError("a model of tables takes one pandas DataFrame; for a row, df.iloc[[n]]")
    named, answers = as_trained(frame, facts, _dialect(facts, False)), []
    if len(frame):
        with copied_table(IN_MEMORY, read_frame(IN_MEMORY, named)) as table:
            answered = _answered(model, facts, table, columns_for(table, facts, flags), threshold)
            answers = [row for _, rows in answered for row in rows]
    added = pd.DataFrame(answers, frame.index, _added(facts, frame.columns))
    if classes := facts["target"].get("classes"):
        typed = typed_classes(classes, named.get(facts["target"]["name"]))
        added[added.columns[0]] = added.iloc[:, 0].map(dict(zip(classes, typed, strict=True)))
    return frame.assign(**{name: it.array for name, it in added.items()})


def _threshold(facts: Facts, given: float | None) -> float:
    if given is not None and len(facts["target"].get("classes", ())) != 2:
        raise UserError(f"--threshold needs two classes, which {facts['target']['name']} has not")
    return facts.get("threshold", 0.5) if given is None else given


def _dialect(facts: Facts, backslashes: bool, encoding: str | None = None) -> Dialect:
    """Read a file as training did, though it may be Unicode where that was not."""
    sparse = [it["name"] for it in facts["columns"] if it["has_gaps"] or "" in it["categories"]]
    header, answers = facts.get("header", True), [facts["target"]["name"]]
    return Dialect(header, backslashes, answers, sparse, encoding, facts.get("encoding", CODE_PAGE))


def _added(facts: Facts, taken: Collection[str]) -> list[str]:
    added = ["prediction", *(f"probability_{name}" for name in facts["target"].get("classes", ()))]
    while set(added) & set(taken):
        added = [f"new_{name}" for name in added]
    return added


def _answered(
    model: nn.Module, facts: Facts, table: Table, columns: list[Column], threshold: float
) -> Answered:
    for chunk, written in zip(table.chunks(), table.chunks(as_written=True), strict=True):
        inputs = torch.from_numpy(encode(chunk, columns, facts["missing"]))
        yield written, _answers(_outputs(model, inputs), facts["target"], threshold)


def _outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    """Apply the model to batches of one size, as the last digits of its sums follow that size."""
    padded = nn.functional.pad(inputs, (0, 0, 0, -len(inputs) % BATCH_ROWS))
    return torch.cat([outputs_of(model, batch) for batch in padded.split(BATCH_ROWS)])[
        : len(inputs)
    ]


def _answers(outputs: Tensor, target: Mapping[str, Any], threshold: float) -> list[list[Any]]:
    if "classes" not in target:
        return (outputs * target["scale"] + target["mean"]).tolist()
    best = Classes(target, threshold).decide(outputs).tolist()
    chances = outputs.softmax(dim=1).tolist()
    return [[target["classes"][code], *row] for code, row in zip(best, chances, strict=True)]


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
