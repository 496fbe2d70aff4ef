"""Each row of new tables, with the model's answer after its own cells."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from stagewise.core.console import UserError, counted, refuse_flags, say
from stagewise.core.files import refuse_overwrite
from stagewise.core.flags import parse_flags, parse_options
from stagewise.core.task import Request
from stagewise.io.tables import save_table
from stagewise.io.text import CODE_PAGE, Dialect
from stagewise.tasks.table.commands.dataframes import IN_MEMORY, as_trained, typed_classes
from stagewise.tasks.table.commands.reading import NEEDED_AS, columns_for
from stagewise.tasks.table.dataset.encoding import Column, encode
from stagewise.tasks.table.ingest.parts import part_files
from stagewise.tasks.table.ingest.readers import read_frame
from stagewise.tasks.table.ingest.table import Table, copied_table, open_table
from stagewise.tasks.table.model.batches import outputs_of
from stagewise.tasks.table.model.objectives import Classes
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
