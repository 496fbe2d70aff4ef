"""The `convert` section, and the user's files as train, valid and test."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from stagewise.core.console import UserError, counted, listed, note, progress_bar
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
    split_samples,
)
from stagewise.tasks.particles import trajectories as store
from stagewise.tasks.particles.readers import SUFFIXES, read_trajectories
from stagewise.tasks.particles.trajectories import SIMULATED, Trajectory, store_of

GAP = 10  # steps left out between blocks of time
SHORTEST = 12  # such block


class Convert(Shares):
    source: str = Field(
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
    if not source.exists():
        raise UserError(f"{source}: no such file or folder (convert.source)")
    if source.is_file():
        return {"train": source}
    files = [path for path in source.iterdir() if path.suffix.lower() in SUFFIXES]
    files.sort(key=lambda path: (SUFFIXES.index(path.suffix.lower()), path.name))
    chosen: dict[Split, Path] = {}
    for path in (path for path in files if not path.name.startswith(".")):
        split = SPLIT_NAMES.get(path.stem.lower())
        if split and split not in chosen:
            chosen[split] = path
        else:
            cause = f"{chosen[split].name} is read" if split else "it names no split"
            note(f"passed over {path}: {cause}")
    if "train" not in chosen:
        held = listed(sorted(path.name for path in source.iterdir()), 5) or "nothing"
        raise UserError(f"{source}: has no train.npz or train.h5; it holds {held}")
    return chosen


def split_trajectories(
    files: Mapping[Split, Path], settings: Convert
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Yield each trajectory with its split. A split that has no file is taken from train."""
    paths = {SPLITS.index(split): files[split] for split in SPLITS if split in files}
    found = [(side, it.digest()) for side, path in paths.items() for it in read_trajectories(path)]
    digests = hashes(digest for _, digest in found)
    samples = Samples(np.array([side for side, _ in found]), group=digests)
    sides = split_samples(samples, settings.valid, settings.test)
    if copies := int((sides == TWIN).sum()):
        note(f"left out {counted(copies, 'trajectory')} with a twin in a held-out split")
    if TRAIN not in sides:
        raise UserError(f"{files['train']}: every trajectory is in valid or test too")
    missing = [side for side in (VALID, TEST) if side not in sides]  # for too few trajectories
    if taken := [SPLITS[side] for side in (VALID, TEST) if side not in sides[samples.given > 0]]:
        how = "time" if missing else "trajectory"
        note(f"{files['train']}: gives {' and '.join(taken)} too, by {how}")
    everything = ((path, it) for path in paths.values() for it in read_trajectories(path))
    for side, (path, trajectory) in zip(sides, everything, strict=True):
        if side == TRAIN and missing:
            yield from _blocks(path, trajectory, settings, missing)
        elif side != TWIN:
            yield SPLITS[side], path, trajectory


def _blocks(
    path: Path, whole: Trajectory, settings: Convert, missing: list[int]
) -> Iterator[tuple[Split, Path, Trajectory]]:
    """Cut a trajectory in time, into train and the `missing` sides."""
    count = len(whole.positions)
    if (used := count - 2 * GAP) < len(SPLITS) * SHORTEST:
        raise UserError(f"{path}: the {count} steps of {whole.name} are too few to split")
    valid = max(settings.valid, SHORTEST / used) if VALID in missing else 0
    test = max(settings.test, SHORTEST / used) if TEST in missing else 0
    samples = Samples(np.full(count, TRAIN), time=np.arange(count))
    sides = split_samples(samples, valid, test, gap=GAP)
    for side in (TRAIN, *missing):
        first, last = np.flatnonzero(sides == side)[[0, -1]]
        name, frames = f"{whole.name}_from_{first}", whole.positions[first : last + 1]
        yield SPLITS[side], path, replace(whole, name=name, positions=frames)


def copy_splits(files: Mapping[Split, Path], settings: Convert, folder: Path) -> None:
    with ExitStack() as stack:
        stores = {it: stack.enter_context(store.create(store_of(it, folder))) for it in SPLITS}
        bar, first = stack.enter_context(progress_bar("convert", None, "trajectory")), None
        for split, path, trajectory in split_trajectories(files, settings):
            where, kind = f"{path}: {trajectory.name}", _kind(trajectory)
            first = first or (where, kind)
            if kind != first[1]:
                raise UserError(f"{where} is {kind}, but {first[0]} is {first[1]}")
            store.add_trajectory(stores[split], trajectory)
            bar.update()


def _kind(it: Trajectory) -> str:
    material = "without" if it.material is None else "with"
    return f"{it.positions.shape[2]}-D {material} a material property"
