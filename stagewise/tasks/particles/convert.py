"""The `convert` section, and copying the user's files into stores of train, valid and test."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from stagewise.core.console import UserError, counted, listed, note, progress_bar
from stagewise.core.dvc_files import require_hashed
from stagewise.core.folds import Fold, current_fold, without_given_test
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
    named_split,
    split_samples,
)
from stagewise.tasks.particles.box import Array, Box, format_bounds
from stagewise.tasks.particles.readers import SUFFIXES, read_trajectories
from stagewise.tasks.particles.runs import Runs, find_runs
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

Given = tuple[int, Path, Trajectory]  # with the side that its file names, and that file


class Convert(Shares):
    source: LocalPath = Field(
        SIMULATED.as_posix(),
        min_length=1,
        description="A folder with train, valid and test as npz or HDF5, a folder of LAMMPS dumps "
        "or XYZ files, or one such file.",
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
        None, description="Each axis's [lower, upper]; null takes the files', or the data's extent."
    )
    periodic: list[bool] | None = Field(
        None, description="Whether each axis is periodic; null asks the files, or the data."
    )
    prescribed: list[int] | None = Field(
        None,
        description="Types whose motion is given; null takes those that never move, and GNS's 3 "
        "or LagrangeBench's -1, 1 and 2.",
    )
    properties: list[str] | None = Field(
        None,
        description="The columns that the model sees for each particle; null takes the physical "
        "ones that are constant in time, such as radius, mass and q.",
    )
    stride: int = Field(1, ge=1, description="Keep every so many frames, for longer steps.")

    @model_validator(mode="after")
    def _has_bounds_in_order(self) -> Self:
        if any(lower >= upper for lower, upper in self.bounds or ()):
            raise ValueError("each of the bounds must be [lower, upper]")
        return self

    def by_axis(self, key: Literal["bounds", "periodic"], dim: int) -> Array | None:
        values = getattr(self, key)
        if values is not None and len(values) != dim:
            raise UserError(
                f"params.yaml: convert.{key} has {len(values)} axes, and the data {dim}"
            )
        return None if values is None else np.array(values, float)


@dataclass(frozen=True)
class Source:
    """Where a split is: in a file, or in some of a folder's runs."""

    path: Path
    runs: Runs | None = None

    def read(self, wanted: Collection[str] = ()) -> Iterator[Trajectory]:
        return read_trajectories(self.path, wanted=wanted, runs=self.runs)


def source_files(source: Path) -> dict[Split, Source]:
    """Find each split. A single file is train, and npz goes before HDF5, and both before dumps."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder (convert.source)")
    if source.is_file():
        return {"train": Source(source)}
    paths = [path for path in source.glob("[!.]*") if path.suffix.lower() in SUFFIXES]
    paths.sort(key=lambda path: (SUFFIXES.index(path.suffix.lower()), path.name))
    files: dict[Split, Source] = {}
    for path in paths:
        split = SPLIT_NAMES.get(path.stem.lower())
        if split and split not in files:
            files[split] = Source(path)
        else:
            cause = f"{files[split].path.name} is read" if split else "it names no split"
            note(f"passed over {path}: {cause}")
    read = [file.path for file in files.values()]
    if "train" not in files:
        runs = find_runs(source)
        files = _runs_by_split(source, runs) | files
        read += [path for paths in runs.values() for path in paths]
    if "train" not in files:
        held = listed(sorted(path.name for path in source.iterdir()), 5) or "nothing"
        raise UserError(
            f"{source}: has no train.npz, train.h5 or dumps to train on; it holds {held}"
        )
    require_hashed([*read, *source.glob(METADATA)], source)
    return files


def _runs_by_split(folder: Path, runs: Runs) -> dict[Split, Source]:
    """Sort runs by the split that their folder or file names. If none is train, the rest are."""
    named = {name: named_split(name.split("/")) for name in runs}
    if "train" in named.values() and (rest := [name for name in runs if not named[name]]):
        raise UserError(
            f"{folder}: some runs are named train, but not {listed(rest)}; move each into train/, "
            "valid/ or test/, or out of the folder"
        )
    parts: dict[Split, Runs] = {}
    for name, paths in runs.items():
        parts.setdefault(named[name] or "train", {})[name] = paths
    return {split: Source(folder, part) for split, part in parts.items()}


def copy_splits(
    files: Mapping[Split, Source], settings: Convert, folder: Path
) -> dict[Split, Store]:
    """Write a store for each split into `folder`, one trajectory at a time."""
    paths = {split: store_path(split, folder) for split in SPLITS}
    with ExitStack() as stack:
        stores = {split: stack.enter_context(create_store(paths[split])) for split in SPLITS}
        bar = stack.enter_context(progress_bar("convert", None, "trajectory"))
        for split, trajectory in _split_trajectories(files, settings):
            add_trajectory(stores[split], trajectory)
            bar.update()
    return {split: Store(path) for split, path in paths.items()}


def _split_trajectories(
    files: Mapping[Split, Source], settings: Convert
) -> Iterator[tuple[Split, Trajectory]]:
    """Yield each trajectory with its split. A split that has no file is taken from train."""
    given, digests, names = [], [], set[str]()
    for side, _, trajectory in _read_all(files, settings):
        names.update(trajectory.type_names)
        given.append(side)
        digests.append(trajectory.digest())
    samples = Samples(np.array(given), group=hashes(digests))
    again = (
        (side, path, trajectory.with_type_names(sorted(names)))
        for side, path, trajectory in _read_all(files, settings)
    )
    if fold := current_fold():
        yield from _split_for_fold(again, samples, fold, settings)
        return
    sides = split_samples(samples, settings.valid, settings.test)
    if copies := int((sides == TWIN).sum()):
        note(f"left out {counted(copies, 'trajectory')} with a twin in a held-out split")
    if TRAIN not in sides:
        raise UserError(f"{files['train'].path}: every trajectory is in valid or test too")

    missing = [side for side in (VALID, TEST) if side not in sides]  # for too few trajectories
    with_a_file = sides[samples.given != TRAIN]
    if from_train := [SPLITS[side] for side in (VALID, TEST) if side not in with_a_file]:
        how = "time" if missing else "trajectory"
        note(f"{files['train'].path}: gives {' and '.join(from_train)} too, by {how}")
    for side, (_, path, trajectory) in zip(sides, again, strict=True):
        if side == TRAIN and missing:
            yield from _cut_in_time(path, trajectory, settings, missing)
        elif side != TWIN:
            yield SPLITS[side], trajectory


def _split_for_fold(
    again: Iterator[Given], samples: Samples, fold: Fold, settings: Convert
) -> Iterator[tuple[Split, Trajectory]]:
    """Deal out all trajectories but a given test's or, if they are too few, cut each in time."""
    _, is_free = without_given_test(samples)
    in_time = is_free.sum() < len(SPLITS)
    sides = np.where(is_free, TRAIN, TWIN) if in_time else fold.split(samples, settings.valid)
    for side, (_, path, trajectory) in zip(sides, again, strict=True):
        named = replace(trajectory, name=f"{path.stem}_{trajectory.name}")  # files repeat names
        if side == TRAIN and in_time:
            yield from _expanding_window(path, named, fold, settings)
        elif side <= TEST:
            yield SPLITS[side], named


def _expanding_window(
    path: Path, whole: Trajectory, fold: Fold, settings: Convert
) -> Iterator[tuple[Split, Trajectory]]:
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
        yield split, replace(whole.cut(first, end), name=f"{whole.name}_from_{first}")


def _read_all(files: Mapping[Split, Source], settings: Convert) -> Iterator[Given]:
    """Yield each trajectory as the settings would have it. All must be of one kind."""
    first: dict[str, tuple[str, str]] = {}  # by trait, its value and where that was seen
    for side, split in enumerate(SPLITS):
        for raw in files[split].read(settings.properties or ()) if split in files else ():
            path = files[split].path
            where = f"{path}: {raw.name}"
            trajectory = _with_settings(where, raw, settings)
            for trait, value in _traits(trajectory).items():
                usual, there = first.setdefault(trait, (value, where))
                if value != usual:
                    raise UserError(f"{where} {value}, but {there} {usual}; {trait}")
            yield side, path, trajectory


def _with_settings(where: str, raw: Trajectory, settings: Convert) -> Trajectory:
    names = list(raw.properties) if settings.properties is None else settings.properties
    if lacking := [name for name in names if name not in raw.properties]:
        raise UserError(
            f"{where}: has no property {lacking[0]} that is constant in time (convert.properties)"
        )
    box = raw.box and _overridden(where, raw.box, settings)
    properties = {name: raw.properties[name] for name in names}
    return replace(raw, properties=properties, box=box).cut(every=settings.stride)


def _overridden(where: str, stated: Box, settings: Convert) -> Box:
    """Let the parameters move a file's walls, which need not be at the ends of a solver's box."""
    dim = len(stated.lower)
    bounds, periodic = settings.by_axis("bounds", dim), settings.by_axis("periodic", dim)
    box = Box(
        stated.bounds if bounds is None else bounds,
        stated.periodic if periodic is None else periodic,
        stated.open_sides if bounds is None else None,
    )
    if not np.allclose(box.periods * stated.periodic, stated.periods * box.periodic, atol=0):
        raise UserError(
            f"{where}: its periodic box is {format_bounds(stated.bounds)}; set convert.bounds to "
            "the same periods, or to null"
        )
    return box


def _traits(trajectory: Trajectory) -> dict[str, str]:
    """Describe what all trajectories must share, each under the way to mend a difference."""
    properties = " and ".join(sorted(trajectory.properties)) or "no property"
    box = trajectory.box
    traits = {
        "keep one kind": f"is {trajectory.positions.shape[2]}-D",
        "choose those that all have in convert.properties": f"has {properties}",
        "keep one kind of box": f"has the boundary {box.boundary}" if box else "states no box",
        "write the types alike": f"{'names' if trajectory.type_names else 'numbers'} its types",
    }
    if len(trajectory.positions) > 1:
        apart = f"{trajectory.timesteps_per_frame or 'unknown'} timesteps"
        apart = f"a time of {trajectory.dt:.4g}" if trajectory.dt else apart
        traits["dump all runs at one interval"] = f"has {apart} between frames"
    return traits


def _cut_in_time(
    path: Path, whole: Trajectory, settings: Convert, missing: list[int]
) -> Iterator[tuple[Split, Trajectory]]:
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
        yield SPLITS[side], replace(whole.cut(first, last + 1), name=f"{whole.name}_from_{first}")
