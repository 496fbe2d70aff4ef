"""Each row of new tables, with the model's answer after its own cells."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from stages.console import UserError, counted, listed, note, say, warn
from stages.engine.task import Request
from stages.formats.files.atomic import spare
from stages.formats.files.tables import save_table
from stages.formats.text.header import Dialect
from stages.table.ingest.cells import DURATION
from stages.table.ingest.encoding import Column, encode
from stages.table.ingest.parts import part_files
from stages.table.ingest.styles import settle_styles
from stages.table.ingest.table import Table, find_column, open_table
from stages.table.model.batches import outputs_of
from stages.table.model.objectives import Classes

NEEDED_AS = "the model needs it"


def predict(model: nn.Module, facts: Mapping[str, Any], request: Request) -> None:
    request.accept("a table", "threshold", "backslashes")
    spare((file for path in request.inputs for file in part_files(path)), request.out)
    if "threshold" in request.options and len(facts["target"].get("classes", ())) != 2:
        raise UserError(f"--threshold needs two classes, which {facts['target']['name']} has not")
    threshold = request.options.get("threshold", facts.get("threshold", 0.5))
    if request.out and request.out.suffix.lower() not in ("", ".csv"):
        raise UserError(f"{request.out}: predictions are written as CSV; name a .csv file")
    trained, target = [Column(**it) for it in facts["columns"]], facts["target"]
    wanted = {column.name: NEEDED_AS for column in trained}
    backslashes = request.options.get("backslashes", facts.get("backslashes", False))
    dialect = Dialect(facts.get("header", True), backslashes, [target["name"]])
    with ExitStack() as stack:
        tables = [stack.enter_context(open_table(path, wanted, dialect)) for path in request.inputs]
        own = [_columns_of(table, trained, facts["missing"]) for table in tables]
        for table in tables:
            _check_durations(table, facts.get("durations", ()))
        names = list(dict.fromkeys(name for table in tables for name in table.columns))
        added = ["prediction", *(f"probability_{name}" for name in target.get("classes", ()))]
        while set(added) & set(names):
            added = [f"new_{name}" for name in added]

        def rows(table: Table, columns: list[Column]) -> Iterator[list[object]]:
            unseen = Counter[str]()
            categories = [column.name for column in columns if column.categories]
            for chunk in table.chunks():
                inputs = torch.from_numpy(encode(chunk, columns, facts["missing"]))
                zeros = (inputs[:, facts["numbers"] :] == 0).sum(dim=0).tolist()
                unseen += Counter(dict(zip(categories, zeros, strict=True)))
                answers = _answers(outputs_of(model, inputs), target, threshold)
                cells = (
                    pd.DataFrame(chunk).reindex(columns=names, fill_value="").to_numpy().tolist()
                )
                yield from map(list.__add__, cells, answers)
            if unseen:
                counts = listed(f"{count:,} in {name}" for name, count in unseen.items())
                note(f"{table.path}: some categories were not seen in training: {counts}")

        save_table(request.out, names + added, chain.from_iterable(map(rows, tables, own)))
    total = counted(sum(map(len, tables)), "row")
    say(f"predict: {total}{f' → {request.out}' if request.out else ''}")


def _columns_of(table: Table, trained: list[Column], missing: list[str]) -> list[Column]:
    """Match the trained columns to this table's names and to its styles of numbers and dates."""
    named = {find_column(table.path, table.columns, it.name, NEEDED_AS): it for it in trained}
    kinds = {name: it.kind for name, it in named.items()}
    styles = settle_styles(table, kinds, missing, {}, {n: it.style for n, it in named.items()})
    return [replace(it, name=name, style=styles.get(name, "")) for name, it in named.items()]


def _check_durations(table: Table, names: Iterable[str]) -> None:
    """Warn of bare numbers, as pandas writes days to xlsx and milliseconds to JSON."""
    for name in names:
        cells = table[find_column(table.path, table.columns, name, NEEDED_AS)]
        if cells.str.contains(r"\d").any() and not cells.str.match(DURATION).any():
            warn(
                f"{table.path}: {name} was a duration in training, so its numbers count as seconds"
            )


def _answers(outputs: Tensor, target: Mapping[str, Any], threshold: float) -> list[list[Any]]:
    if "classes" not in target:
        return (outputs * target["scale"] + target["mean"]).tolist()
    best = Classes(target, threshold).decide(outputs).tolist()
    chances = outputs.softmax(dim=1).tolist()
    return [[target["classes"][code], *row] for code, row in zip(best, chances, strict=True)]
