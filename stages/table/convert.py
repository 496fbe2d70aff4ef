"""Type the columns, split the rows, and store them as the numbers that the model takes."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from stages import params
from stages.console import UserError, counted, run, say
from stages.engine.splits import SPLITS
from stages.formats.files.atomic import atomic_folder
from stages.formats.files.tables import save_table
from stages.table.dataset.encoding import encode
from stages.table.dataset.rows import FORMAT, MANIFEST, PLACES, ROWS, write_rows
from stages.table.ingest.columns import Columns, wanted_columns
from stages.table.ingest.features import fit_features
from stages.table.ingest.kinds import IN_SECONDS
from stages.table.ingest.leaks import warn_of_giveaways
from stages.table.ingest.options import Convert
from stages.table.ingest.splitting import TEST, TRAIN, VALID, repeats_of, split_rows, undersampled
from stages.table.ingest.table import Table, open_table
from stages.table.ingest.target import fit_target

UNUSED = len(SPLITS)  # the split of a row that undersampling leaves out


def convert(table: Table, settings: Convert, folder: Path) -> list[int]:
    """Write the table's encoded rows into `folder`, and return the size of each split."""
    columns = Columns(table, settings)
    cells, values = table[columns.target], columns.values(columns.target)
    repeats = repeats_of(columns)
    splits, units = split_rows(columns, values, repeats)
    for empty in set(range(len(SPLITS))) - set(splits.tolist()):
        raise UserError(f"{table.path}: of {counted(len(table), 'row')}, {SPLITS[empty]} gets none")
    train = splits == TRAIN
    features = fit_features(columns, train)
    target, answers = fit_target(table, cells, values, train, settings.positive)
    if settings.balance:
        if "classes" not in target:
            raise UserError(f"params.yaml: convert.balance needs classes; {cells.name} is a number")
        kept = undersampled(answers[train], settings.balance, settings.seed)
        splits[train] = np.where(kept, TRAIN, UNUSED)

    twins = repeats.twins(*(splits == it for it in (TRAIN, VALID, TEST)))
    is_given = settings.group or settings.time or settings.split
    twins.warn("rows", "" if is_given else "convert.group_twins: true keeps them together")

    sizes = np.bincount(splits)[:UNUSED].tolist()
    inputs = (encode(chunk, features, settings.missing) for chunk in table.chunks())
    write_rows(folder, inputs, splits, answers, units)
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
        "twins": asdict(twins),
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
    fresh = repeats.by_chance | ~repeats.in_train(train)[splits == VALID]
    warn_of_giveaways(folder, manifest, fresh)
    names = np.array([*SPLITS, "unused"], object)[splits]
    places = ([*own, name] for own, name in zip(table.spelled(cells.index), names, strict=True))
    save_table(folder / PLACES, [*["file"][: len(table.parts)], table.place, "split"], places)
    return sizes


def main() -> None:
    settings = params.load("convert", Convert)
    source = Path(settings.source)
    with (
        open_table(source, wanted_columns(settings), settings.dialect, settings.sheet) as table,
        atomic_folder(ROWS) as folder,
    ):
        sizes = convert(table, settings, folder)
    shown = ", ".join(f"{size:,} {split}" for split, size in zip(SPLITS, sizes, strict=True))
    say(f"convert: {shown} rows → {ROWS}")


if __name__ == "__main__":
    run(main)
