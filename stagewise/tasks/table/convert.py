"""Type the columns, split the rows, and store them as the numbers that the model takes."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, listed, progress, say
from stagewise.core.splits import GAP, SPLITS, TEST, TRAIN, left_out, percent
from stagewise.io.paths import natural_key
from stagewise.io.tables import save_table
from stagewise.tasks.table.cells import labels, short_years, spelling
from stagewise.tasks.table.encoding import Column, encode, fitted
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.kinds import IN_SECONDS, MOST_CLASSES
from stagewise.tasks.table.ingest.leaks import refuse_leaks
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.splits import split_rows, undersampled, with_split_column
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.rows import FORMAT, MANIFEST, PLACES, write_rows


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


def fit_features(columns: Columns, train: NDArray[np.bool_]) -> list[Column]:
    """Fit the encoding of each column to train, and print the type of every column."""
    features, lines, kinds = [], [], columns.kinds
    width, most = min(max(map(len, kinds)), 40), columns.settings.max_categories
    for name in progress(columns.table.columns, "columns", len(kinds), "column"):
        kind, remarks = kinds[name], [columns.reasons[name]]
        if name == columns.target:
            remarks.insert(0, f"the target, to {'regress' if kind == 'number' else 'classify'}")
            if kind == "category":
                remarks.append(_merged(columns.table[name], columns.values(name)))
        elif kind != "ignored":
            values = columns.values(name)
            if column := fitted(columns.unfitted(name), values[train], most):
                features.append(column)
                remarks += _remarks(columns, column, values, train)
            else:
                kind, remarks = "ignored", ["the same in all of train"]
        lines.append(f"  {name:{width}}  {kind:8}  {'; '.join(filter(None, remarks))}")
    say("\n".join(line.rstrip() for line in lines))
    if not features:
        raise UserError(f"{columns.table.path}: no column is left to learn from; see convert.types")
    return features


def _remarks(
    columns: Columns, column: Column, values: pd.Series, train: NDArray[np.bool_]
) -> list[str]:
    """Say how a column was read, wherever that could have been done in another way."""
    cells, remarks = columns.table[column.name], []
    if column.kind == "category":
        kept, distinct = len(column.categories), values[train].nunique()
        remarks += [counted(distinct, "value"), _merged(cells, values)]
        if kept < distinct:
            lost = percent(float((column.codes(values) == 0).mean()))
            remarks.append(
                f"convert.max_categories keeps {kept:,}, so {lost} of the rows have none"
            )
    elif column.kind == "date":
        remarks += [column.clock or column.style.replace("_", " ")]
        if len(short_years(cells)):
            remarks.append(f"two-digit years are {column.first_year} to {column.first_year + 99}")
    gaps = int((values.array == "").sum() if column.categories else values.isna().sum())
    return [*remarks, f"{gaps:,} missing" if gaps else ""]


def _merged(cells: pd.Series, values: pd.Series) -> str:
    """Name the spellings that are read as a commoner one."""
    commonest: dict[str, str] = {}
    merged = {}
    for text, value in pd.DataFrame({"text": cells, "value": values}).value_counts().index:
        spelled = spelling(text)
        if value and commonest.setdefault(value, spelled) != spelled:
            merged[spelled] = f"{spelled!r} is {commonest[value]!r}"
    return listed(merged.values(), 2)


FARTHEST = 1e18  # standard deviations, whose square float32 still holds


def fit_target(
    table: Table,
    cells: pd.Series,
    values: pd.Series,
    train: NDArray[np.bool_],
    positive: str | None,
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Describe the target for the model file, and give each row's class or scaled value."""
    name, where = str(cells.name), table.path
    if values[train].nunique() < 2:
        raise UserError(f"{where}: {name} is the same in all of train; there is nothing to learn")
    if positive is not None and (values.dtype == float or values.nunique() != 2):
        raise UserError(f"params.yaml: convert.positive needs two classes, which {name} has not")
    if values.dtype == float:
        with np.errstate(over="ignore"):
            mean, scale = float(values[train].mean()), float(values[train].std(ddof=0))
            scaled = (values - mean) / scale
        if not np.isfinite(scale) or scaled.abs().max() > FARTHEST:
            row = values.abs().idxmax()
            raise UserError(
                f"{table.where(row)}: {name} is {cells[row]}, so far from the rest that the loss "
                "would not be finite; mend it, or list it in convert.missing"
            )
        return {"name": name, "mean": mean, "scale": scale}, scaled.to_numpy()

    keys = sorted(values.unique(), key=natural_key)
    codes = pd.Index(keys).get_indexer(values)
    if len(keys) > min(MOST_CLASSES, max(len(values) / 2, 2)):
        raise UserError(
            f"{where}: {name} has {counted(len(keys), 'different value')} in {len(values):,} rows, "
            f"such as {listed(map(repr, keys[:3]))}: too many for classes. If it is a number, say "
            "so in convert.types"
        )
    # Each class goes by its most common spelling.
    classes = cells.groupby(codes).agg(lambda own: own.mode().iloc[0]).tolist()
    counts = np.bincount(codes[train], minlength=len(keys))
    sizes = (f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True))
    say(f"convert: {len(classes):,} classes, with their rows in train: {listed(sizes, 12)}")
    if absent := [classes[code] for code in np.flatnonzero(counts == 0)]:
        say(f"convert: train has no row of {listed(absent)}, which the model cannot learn")
    shares = np.maximum(counts, 0.5) / np.maximum(counts, 0.5).sum()  # for a finite log loss
    target: dict[str, Any] = {"name": name, "classes": classes, "shares": shares.tolist()}
    if len(keys) == 2:
        target["positive"] = int(counts[1] <= counts[0])
        if positive is not None:
            if (key := labels(pd.Series([positive], dtype="str"), keys)[0]) not in keys:
                known = " or ".join(classes)
                raise UserError(
                    f"params.yaml: convert.positive cannot be {positive!r}: give {known}"
                )
            target["positive"] = keys.index(key)
    return target, codes
