"""The `convert` section, and copying the user's files into stores of train, valid and test."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from stagewise.core.console import UserError, counted, listed, note, progress_bar, warn
from stagewise.core.dvc_files import require_hashed
from stagewise.core.folds import Fold, current_fold
from stagewise.core.params import LocalPath
from stagewise.core.splits import (
    SPLIT_NAMES,
    SPLITS,
    TEST,
    TRAIN,
    TWIN,
    VALID,
    Samples,
    Shares,
    Split,
    hashes,
    kept_apart,
    split_samples,
)
from stagewise.tasks.particles.readers import SUFFIXES, read_trajectories
from stagewise.tasks.particles.trajectories import (
    METADATA,
    SIMULATED,
    Store,
    Trajectory,
    add_trajectory,
    create_store,
    store_path,
)

GAP = 10  # steps left out between blocks of time
SHORTEST = 12  # steps of such a block


class Convert(Shares):
    source: LocalPath = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A folder with train, valid and test as npz or HDF5, or one such file.",
    )
    valid: float = Field(0.1, gt=0, lt=1, description="Share of train for a missing valid file.")
    test: float = Field(0.1, gt=0, lt=1, description="Share of train for a missing test file.")
    radius: float | None = Field(
        None,
        gt=0,
        description="The distance within which particles interact; null takes metadata.json's, or "
        "proposes one.",
    )
    bounds: list[tuple[float, float]] | None = Field(
        None, description="Each axis's [lower, upper]; null takes metadata.json's, or the data's."
    )
    periodic: list[bool] | None = Field(
        None, description="Whether each axis is periodic; null asks metadata.json, or the data."
    )
    prescribed: list[int] | None = Field(
        None,
        description="Types whose motion is given; null is [3], or for LagrangeBench [-1, 1, 2].",
    )

    @model_validator(mode="after")
    def _has_bounds_in_order(self) -> Self:
        if any(lower >= upper for lower, upper in self.bounds or ()):
            raise ValueError("each of the bounds must be [lower, upper]")
        return self


def source_files(source: Path) -> dict[Split, Path]:
    """Find the file of each split. A single file is train, and an npz file goes before HDF5."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder (convert.source)")
    if source.is_file():
        return {"train": source}
    paths = [path for path in source.glob("[!.]*") if path.suffix.lower() in SUFFIXES]
    paths.sort(key=lambda path: (SUFFIXES.index(path.suffix.lower()), path.name))
    files: dict[Split, Path] = {}
    for path in paths:
        split = SPLIT_NAMES.get(path.stem.lower())
        if split and split not in files:
            files[split] = path
        else:
            cause = f"{files[split].name} is read" if split else "it names no split"
            note(f"passed over {path}: {cause}")
    if "train" not in files:
        held = listed(sorted(path.name for path in source.iterdir()), 5) or "nothing"
        raise UserError(f"{source}: has no train.npz or train.h5; it holds {held}")
    require_hashed([*files.values(), *source.glob(METADATA)], source)
    return files


def copy_splits(files: Mapping[Split, Path], settings: Convert, folder: Path) -> dict[Split, Store]:
    """Write a store for each split into `folder`, one trajectory at a time."""
    force = files["train"].with_name("force.py")  # as LagrangeBench has
    if force.exists():
        warn(
            f"{force}: is never run, so the model is not told that force. If it varies with place, "
            "set model.position: true, and the model learns it from the data"
        )

    paths = {split: store_path(split, folder) for split in SPLITS}
    first_with_kind: dict[str, str] = {}
    with ExitStack() as stack:
        stores = {split: stack.enter_context(create_store(paths[split])) for split in SPLITS}
        bar = stack.enter_context(progress_bar("convert", None, "trajectory"))
        for split, path, trajectory in _split_trajectories(files, settings):
            properties = " and ".join(sorted(trajectory.properties)) or "no property"
            kind = f"{trajectory.positions.shape[2]}-D with {properties}"
            first_with_kind.setdefault(kind, f"{path}: {trajectory.name}")
            if len(first_with_kind) > 1:
                (usual, first), (odd, latest) = first_with_kind.items()
                raise UserError(f"{latest} is {odd}, but {first} is {usual}")
            add_trajectory(stores[split], trajectory)
            bar.update()
    return {split: Store(path) for split, path in paths.items()}


def _split_trajectories(
    files: Mapping[Split, Path], settings: Convert
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Yield each trajectory with its split. A split that has no file is taken from train."""
    given, digests = [], []
    for side, _, trajectory in _read_all(files):
        given.append(side)
        digests.append(trajectory.digest())
    samples = Samples(np.array(given), group=hashes(digests))
    if fold := current_fold():
        yield from _split_for_fold(files, samples, fold, settings)
        return
    sides = split_samples(samples, settings.valid, settings.test)
    if copies := int((sides == TWIN).sum()):
        note(f"left out {counted(copies, 'trajectory')} with a twin in a held-out split")
    if TRAIN not in sides:
        raise UserError(f"{files['train']}: every trajectory is in valid or test too")

    missing = [side for side in (VALID, TEST) if side not in sides]  # for too few trajectories
    with_a_file = sides[samples.given != TRAIN]
    if from_train := [SPLITS[side] for side in (VALID, TEST) if side not in with_a_file]:
        how = "time" if missing else "trajectory"
        note(f"{files['train']}: gives {' and '.join(from_train)} too, by {how}")
    for side, (_, path, trajectory) in zip(sides, _read_all(files), strict=True):
        if side == TRAIN and missing:
            yield from _cut_in_time(path, trajectory, settings, missing)
        elif side != TWIN:
            yield SPLITS[side], path, trajectory


def _split_for_fold(
    files: Mapping[Split, Path], samples: Samples, fold: Fold, settings: Convert
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Deal out all trajectories but a given test's or, if they are too few, cut each in time."""
    is_free = kept_apart(samples, np.where(samples.given == TEST, TEST, TRAIN)) == TRAIN
    in_time = is_free.sum() < len(SPLITS)
    sides = np.where(is_free, TRAIN, TWIN) if in_time else fold.split(samples, settings.valid)
    for side, (_, path, trajectory) in zip(sides, _read_all(files), strict=True):
        named = replace(trajectory, name=f"{path.stem}_{trajectory.name}")  # files repeat names
        if side == TRAIN and in_time:
            yield from _expanding_window(path, named, fold, settings)
        elif side <= TEST:
            yield SPLITS[side], path, named


def _expanding_window(
    path: Path, whole: Trajectory, fold: Fold, settings: Convert
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Cut out the fold's block of time as its test, and valid and train from what came before."""
    steps = len(whole.positions)
    untested = max(steps // (fold.count + 1), 2 * (SHORTEST + GAP))
    length = (steps - untested) // fold.count
    if length < SHORTEST:
        raise UserError(f"{path}: the {steps} steps of {whole.name} are too few for these `folds`")
    test = untested + fold.place * length
    valid = test - GAP - max(SHORTEST, round(settings.valid * (test - 2 * GAP)))
    spans = (0, valid - GAP), (valid, test - GAP), (test, test + length)
    for split, (first, end) in zip(SPLITS, spans, strict=True):
        name, frames = f"{whole.name}_from_{first}", whole.positions[first:end]
        yield split, path, replace(whole, name=name, positions=frames)


def _read_all(files: Mapping[Split, Path]) -> Iterator[tuple[int, Path, Trajectory]]:
    """Yield each trajectory with the side that its file names, and that file."""
    for side, split in enumerate(SPLITS):
        if split in files:
            for trajectory in read_trajectories(files[split]):
                yield side, files[split], trajectory


def _cut_in_time(
    path: Path, whole: Trajectory, settings: Convert, missing: list[int]
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Cut a trajectory into blocks of time, for train and the `missing` sides."""
    steps = len(whole.positions)
    usable = steps - 2 * GAP
    if usable < len(SPLITS) * SHORTEST:
        raise UserError(f"{path}: the {steps} steps of {whole.name} are too few to split")
    valid = max(settings.valid, SHORTEST / usable) if VALID in missing else 0
    test = max(settings.test, SHORTEST / usable) if TEST in missing else 0
    samples = Samples(np.full(steps, TRAIN), time=np.arange(steps))
    sides = split_samples(samples, valid, test, gap=GAP)
    for side in (TRAIN, *missing):
        first, last = np.flatnonzero(sides == side)[[0, -1]]
        name, frames = f"{whole.name}_from_{first}", whole.positions[first : last + 1]
        yield SPLITS[side], path, replace(whole, name=name, positions=frames)
