"""Type the columns, split the rows, and store them as the numbers that the model takes."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError
from stagewise.core.splits import GAP, SPLITS, TEST, TRAIN, left_out
from stagewise.io.tables import save_table
from stagewise.tasks.table.dataset.encoding import encode
from stagewise.tasks.table.dataset.rows import FORMAT, MANIFEST, PLACES, write_rows
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.features import fit_features
from stagewise.tasks.table.ingest.kinds import IN_SECONDS
from stagewise.tasks.table.ingest.leaks import refuse_leaks
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.own_split import with_split_column
from stagewise.tasks.table.ingest.splitting import split_rows, undersampled
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.ingest.target import fit_target


def convert(table: Table, settings: Convert, folder: Path) -> str:
    """Write the table's encoded rows into `folder`, and say how they were split."""
    columns = Columns(table, with_split_column(table, settings))
    cells, values = table[columns.target], columns.values(columns.target)
    split = split_rows(columns)
    refuse_leaks(columns, split)
    splits = split.sides.copy()
    train = splits == TRAIN
    features = fit_features(columns, train)
    target, answers = fit_target(table, cells, values, train, settings.positive)
    if settings.balance:
        if "classes" not in target:
            raise UserError(f"params.yaml: convert.balance needs classes; {cells.name} is a number")
        kept = undersampled(answers[train], settings.balance, settings.seed)
        splits[train] = np.where(kept, TRAIN, GAP)

    inputs = (encode(chunk, features, settings.missing) for chunk in table.chunks())
    write_rows(folder, inputs, splits, answers, split.units)
    # Of the test's rows and answers alone, so that a report can judge a change of features.
    tested = np.flatnonzero(splits == TEST)
    fingerprint = hashlib.sha256(repr([tested.tolist(), values.iloc[tested].tolist()]).encode())
    manifest: dict[str, Any] = {
        "target": target,
        "columns": list(map(asdict, features)),
        "missing": settings.missing,
        "numbers": sum(column.numbers for column in features),
        "categories": [len(column.categories) for column in features if column.categories],
        "fingerprint": fingerprint.hexdigest(),
        "twins": asdict(split.repeats.twins(splits)),
    }
    if settings.header is not True:
        manifest["header"] = table.columns
    if timed := [it.name for it in features if columns.reasons[it.name] == IN_SECONDS]:
        manifest["durations"] = timed
    if settings.backslashes:
        manifest["backslashes"] = True
    if settings.encoding:
        manifest["encoding"] = settings.encoding
    FORMAT.write_json(folder / MANIFEST, manifest)
    names = np.array([*SPLITS, "unused"], object)[splits.clip(max=GAP)]
    places = ([*own, name] for own, name in zip(table.spelled(cells.index), names, strict=True))
    save_table(folder / PLACES, [*["file"][: len(table.parts)], table.place, "split"], places)
    sizes = ", ".join(f"{(splits == side).sum():,} {name}" for side, name in enumerate(SPLITS))
    return f"{sizes} rows, {split.how}{left_out(splits, 'row')}"
