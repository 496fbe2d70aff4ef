"""Fitting the inputs and the target to train, and storing the rows as the model takes them."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, listed, progress, say
from stagewise.core.fold_paths import FOLD
from stagewise.core.splits import GAP, SPLITS, TEST, TRAIN, Sides, left_out, percent
from stagewise.io.paths import natural_key
from stagewise.io.tables import save_table
from stagewise.tasks.table.cells import labels, short_years, spelling
from stagewise.tasks.table.encoding import Column, are_gaps, encode, fit_categories, fit_scale
from stagewise.tasks.table.ingest.columns import Columns, Mask
from stagewise.tasks.table.ingest.kinds import ID_NAME, IN_SECONDS, MOST_CLASSES
from stagewise.tasks.table.ingest.leaks import YEAR_NAME, folds_of
from stagewise.tasks.table.ingest.readers import Table
from stagewise.tasks.table.ingest.splits import RowSplit
from stagewise.tasks.table.rows import (
    FORMAT,
    MANIFEST,
    OWN_ROWS,
    PLACES,
    input_count,
    input_places,
    write_rows,
)
from stagewise.tasks.table.text import answers_for_text, fit_text

Target = tuple[dict[str, Any], NDArray[Any]]  # its entry in the manifest, and each row's answer
FARTHEST = 1e18  # standard deviations, whose square float32 still holds
MOST_TEXTS = 100_000  # of train, to fit a text's scores on
TEXT_FOLDS = 5
TELLING = 3.5  # standard errors, by which a text's score must correlate with the target

HeldOut = dict[str, pd.DataFrame]  # by column, the scores of the texts that they were fitted on


def store_rows(columns: Columns, split: RowSplit, folder: Path) -> str:
    """Write the encoded rows, their manifest and their places, and say how they were split."""
    settings = columns.settings
    sides = split.sides.copy()
    is_train = sides == TRAIN
    features, held_out = fit_features(columns, split)
    target, answers = fit_target(columns, is_train)
    if settings.balance:
        if "classes" not in target:
            raise UserError(
                f"params.yaml: convert.balance needs classes; {columns.target} is a number"
            )
        is_kept = undersampled(answers[is_train], settings.balance, settings.seed)
        sides[is_train] = np.where(is_kept, TRAIN, GAP)

    stored = list(map(asdict, features))
    inputs = _encoded(columns, features, held_out, input_places(stored))
    write_rows(folder, inputs, sides, answers, split.units)
    manifest = {
        "target": target,
        "columns": stored,
        "missing": settings.missing,
        "numbers": sum(input_count(column) for column in stored if column["kind"] != "category"),
        "categories": [len(column.categories) for column in features if column.categories],
        "fingerprint": _test_fingerprint(columns, sides),
        "twins": asdict(split.repeats.twins(sides)),
        "consecutive": split.is_in_time,
        **_how_written(columns, features),
    }
    FORMAT.write_json(folder / MANIFEST, manifest)
    _save_places(folder / PLACES, columns, sides)
    sizes = ", ".join(f"{(sides == side).sum():,} {name}" for side, name in enumerate(SPLITS))
    return f"{sizes} rows, {split.how}{left_out(sides, 'row')}"


def _encoded(
    columns: Columns, features: list[Column], held_out: HeldOut, places: dict[str, range]
) -> Iterator[NDArray[np.float32]]:
    """Encode the rows as `predict` would, except for the texts that a score was fitted on."""
    for chunk in columns.table.chunks():
        inputs = encode(chunk, features, columns.settings.missing)
        for name, scores in held_out.items():
            found = scores.index.get_indexer(chunk[name].index)
            span = slice(places[name].start, places[name].start + scores.shape[1])
            inputs[found >= 0, span] = scores.iloc[found[found >= 0]]
        yield inputs


def undersampled(classes: NDArray[np.int64], ratio: float, seed: int) -> Mask:
    """Mark the rows to keep, so that no class has more than `ratio` times the rarest."""
    draws = pd.Series(np.random.default_rng([seed, 1]).random(len(classes))).groupby(classes)
    return (draws.rank(method="first") <= ratio * draws.size().min()).to_numpy()


def _test_fingerprint(columns: Columns, sides: Sides) -> str:
    """Hash the test's rows and answers alone, so that a report can judge a change of inputs."""
    tested = np.flatnonzero(sides == TEST)
    answers = columns.values(columns.target).iloc[tested]
    return hashlib.sha256(repr([tested.tolist(), answers.tolist()]).encode()).hexdigest()


def _how_written(columns: Columns, features: list[Column]) -> dict[str, Any]:
    """Gather what is unusual about the file, so that `predict` can read new rows alike."""
    settings = columns.settings
    durations = [column.name for column in features if columns.reasons[column.name] == IN_SECONDS]
    unusual = {
        "header": None if settings.header is True else columns.table.columns,
        "durations": durations,
        "backslashes": settings.backslashes,
        "encoding": settings.encoding,
    }
    return {key: value for key, value in unusual.items() if value}


def _save_places(path: Path, columns: Columns, sides: Sides) -> None:
    """Write each row's place in its file, its split, and what it is known by."""
    table = columns.table
    splits = np.array([*SPLITS, "unused"], object)[sides.clip(max=GAP)]
    values = {"split": splits, "position": table.positions()}
    if name := _id_column(columns):
        values["id"] = table[name]
    if columns.settings.group:
        name = columns.found[columns.settings.group]
        groups = columns.values(name, "category")
        values["group"] = table[name].where(groups != "", "").groupby(groups).transform("first")
    header = ["file", table.place, *values] if table.parts else [table.place, *values]
    rows = zip(table.index, *values.values(), strict=True)
    save_table(path, header, ([*table.locate(row), *cells] for row, *cells in rows))


def _id_column(columns: Columns) -> str | None:
    """Find a column of ids that tells all rows apart. A saved index serves if there is no other."""
    ignored = [name for name, kind in columns.kinds.items() if kind == "ignored"]
    named = filter(ID_NAME.search, ignored)
    for name in sorted(named, key=lambda name: not name.lower().endswith("id")):
        cells = columns.table[name]
        if cells.is_unique and (cells != "").all():
            return name
    return None


# The inputs


def fit_features(columns: Columns, split: RowSplit) -> tuple[list[Column], HeldOut]:
    """Fit the encoding of each input to train, and print the type of every column."""
    names, is_train = columns.table.columns, split.sides == TRAIN
    width = min(max(map(len, names)), 40)
    time = columns.found.get(columns.settings.time or "")
    features, lines, held_out = [], [], HeldOut()
    for name in progress(names, "columns", len(names), "column"):
        kind, remarks = columns.kinds[name], [columns.reasons[name]]
        if name == columns.target and kind == "number":
            remarks = ["the target, to regress", *remarks]
        elif name == columns.target:
            merged = _merged_spellings(columns.table[name], columns.values(name))
            remarks = ["the target, to classify", *remarks, merged]
        elif kind != "ignored":
            values = columns.values(name)
            if kind == "category":
                most = columns.settings.max_categories
                column = fit_categories(columns.unfitted[name], values[is_train], most)
            elif kind == "text":
                column, scores = _fit_text_column(columns, name, split)
                held_out |= {name: scores} if column else {}
            else:
                is_time = kind == "date" or name == time or bool(YEAR_NAME.fullmatch(name))
                unfitted = replace(columns.unfitted[name], is_time=is_time)
                column = fit_scale(unfitted, values[is_train])
            if column:
                features.append(replace(column, gap_share=float(are_gaps(values[is_train]).mean())))
                remarks += _remarks(column, columns.table[name], values, is_train)
            elif kind == "text":
                kind, remarks = "ignored", ["text whose words say nothing of the target"]
            else:
                kind, remarks = "ignored", ["the same in all of train"]
        lines.append(f"  {name:{width}}  {kind:8}  {'; '.join(filter(None, remarks))}".rstrip())
    say("\n".join(lines))
    if not features:
        raise UserError(f"{columns.table.path}: no column is left to learn from; see convert.types")
    return features, held_out


def _fit_text_column(
    columns: Columns, name: str, split: RowSplit
) -> tuple[Column | None, pd.DataFrame]:
    """Fit a text's scores to train, and give those of its rows. A useless text has no column."""
    train = np.flatnonzero(split.sides == TRAIN)
    rows = np.sort(np.random.default_rng(0).permutation(train)[:MOST_TEXTS])
    texts = columns.values(name).iloc[rows]
    answers = answers_for_text(columns.values(columns.target).iloc[rows])
    folds = folds_of(replace(split.samples[rows], time=None), count=TEXT_FOLDS)
    if not (folds := [(known, asked) for known, asked in folds if known.any() and asked.any()]):
        return None, pd.DataFrame()

    model, scores = fit_text(texts.tolist(), answers, folds)
    agreement = (scores * (answers - answers.mean(axis=0))).sum(axis=1)
    if agreement.mean() <= TELLING * agreement.std() / len(rows) ** 0.5:
        return None, pd.DataFrame()
    scale, has_gaps = float(scores.std()), bool((texts == "").any())
    column = replace(columns.unfitted[name], text=asdict(model), scale=scale, has_gaps=has_gaps)
    return column, pd.DataFrame(scores / scale, texts.index)


def _remarks(column: Column, cells: pd.Series, values: pd.Series, is_train: Mask) -> list[str]:
    """Say how a column was read, wherever that could have been done in another way."""
    remarks = []
    if column.kind == "category":
        kept, distinct = len(column.categories), values[is_train].nunique()
        remarks += [counted(distinct, "value"), _merged_spellings(cells, values)]
        if kept < distinct:
            lost = percent(float((column.codes(values) == 0).mean()))
            remarks.append(
                f"convert.max_categories keeps {kept:,}, so {lost} of the rows have none"
            )
    elif column.kind == "date":
        remarks.append(column.clock or column.style.replace("_", " "))
        if len(short_years(cells)):
            remarks.append(f"two-digit years are {column.first_year} to {column.first_year + 99}")
    elif column.kind == "text":
        remarks.append(counted(len(column.text["terms"]), "term"))
    if gaps := are_gaps(values).sum():
        remarks.append(f"{gaps:,} missing")
    return remarks


def _merged_spellings(cells: pd.Series, values: pd.Series) -> str:
    """Name the spellings that are read as a commoner one."""
    commonest: dict[str, str] = {}
    merged = {}
    for text, value in pd.DataFrame({"text": cells, "value": values}).value_counts().index:
        spelled = spelling(text)
        usual = commonest.setdefault(value, spelled)
        if value and spelled != usual:
            merged[spelled] = f"{spelled!r} is {usual!r}"
    return listed(merged.values(), 2)


# The target


def fit_target(columns: Columns, is_train: Mask) -> Target:
    """Describe the target for the model file, and give each row's class or scaled value."""
    table, name, positive = columns.table, columns.target, columns.settings.positive
    values = columns.values(name)
    is_number = columns.kinds[name] == "number"
    if values[is_train].nunique() < 2:
        raise UserError(
            f"{table.path}: {name} is the same in all of train; there is nothing to learn"
        )
    if positive is not None and (is_number or values.nunique() != 2):
        raise UserError(f"params.yaml: convert.positive needs two classes, which {name} has not")
    if is_number:
        return _scaled_target(table, name, values, is_train)
    return _class_target(table, name, values, is_train, positive)


def _scaled_target(table: Table, name: str, values: pd.Series, is_train: Mask) -> Target:
    with np.errstate(over="ignore"):
        mean, scale = float(values[is_train].mean()), float(values[is_train].std(ddof=0))
        scaled = (values - mean) / scale
    if not np.isfinite(scale) or scaled.abs().max() > FARTHEST:
        row = values.abs().idxmax()
        raise UserError(
            f"{table.where(row)}: {name} is {table[name][row]}, so far from the rest that the loss "
            "would not be finite; mend it, or list it in convert.missing"
        )
    target = {"name": name, "mean": mean, "scale": scale, "lowest": float(values[is_train].min())}
    return target, scaled.to_numpy()


def _class_target(
    table: Table, name: str, values: pd.Series, is_train: Mask, positive: str | None
) -> Target:
    keys = sorted(values.unique(), key=natural_key)
    if len(keys) > min(MOST_CLASSES, max(len(values) / 2, 2)):
        raise UserError(
            f"{table.path}: {name} has {counted(len(keys), 'different value')} in {len(values):,} "
            f"rows, such as {listed(map(repr, keys[:3]))}: too many for classes. If it is a "
            "number, say so in convert.types"
        )
    codes = pd.Index(keys).get_indexer(values)
    # Each class goes by its most common spelling.
    classes = table[name].groupby(codes).agg(lambda cells: cells.mode().iloc[0]).tolist()
    counts = np.bincount(codes[is_train], minlength=len(keys))
    sizes = (f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True))
    say(f"convert: {len(classes):,} classes, with their rows in train: {listed(sizes, 12)}")
    if absent := [classes[code] for code in np.flatnonzero(counts == 0)]:
        say(f"convert: train has no row of {listed(absent)}, which the model cannot learn")

    smoothed = np.maximum(counts, 0.5)  # for a finite log loss
    shares = smoothed / smoothed.sum()
    target: dict[str, Any] = {"name": name, "classes": classes, "shares": shares.tolist()}
    if positive is not None:
        key = labels(pd.Series([positive], dtype="str"), keys)[0]
        if key not in keys:
            known = " or ".join(classes)
            raise UserError(f"params.yaml: convert.positive cannot be {positive!r}: give {known}")
        target["positive"] = keys.index(key)
    elif len(keys) == 2 and FOLD:  # whose train may have the other class as the rarer
        target["positive"] = FORMAT.read_json(OWN_ROWS / MANIFEST)["target"]["positive"]
    elif len(keys) == 2:
        target["positive"] = int(counts[1] <= counts[0])  # the rarer one
    return target, codes
