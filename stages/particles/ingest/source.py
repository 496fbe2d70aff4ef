"""The `convert` section, and the user's files as train, valid and test."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from stages.console import UserError, listed, note
from stages.engine.splits import SPLIT_NAMES, SPLITS, Shares, Split, split_in_time, split_units
from stages.particles.dataset.store import SIMULATED
from stages.particles.dataset.trajectory import Trajectory
from stages.particles.ingest.readers import SUFFIXES, read_trajectories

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
    for split in (split for split in SPLITS if split in files):
        path = files[split]
        if split == "train" and len(files) < len(SPLITS):
            for part, trajectory in _divided(path, settings, [s for s in SPLITS if s not in files]):
                yield part, path, trajectory
        else:
            yield from ((split, path, trajectory) for trajectory in read_trajectories(path))


def _divided(
    path: Path, settings: Convert, missing: list[Split]
) -> Iterator[tuple[Split, Trajectory]]:
    """Divide train by whole trajectories, or if there are too few, by blocks of time."""
    digests = {it.name: it.digest() for it in read_trajectories(path)}
    units = sorted(set(digests.values()))
    by_time = len(units) < len(SPLITS)
    note(f"{path}: gives {' and '.join(missing)} too, by {'time' if by_time else 'trajectory'}")
    splits = {} if by_time else split_units(units, settings.valid, settings.test)
    for it in read_trajectories(path):
        if by_time:
            yield from _blocks(path, it, settings, missing)
        else:
            split = splits[digests[it.name]]
            yield split if split in missing else "train", it


def _blocks(
    path: Path, it: Trajectory, settings: Convert, missing: list[Split]
) -> Iterator[tuple[Split, Trajectory]]:
    if (used := len(it.positions) - 2 * GAP) < len(SPLITS) * SHORTEST:
        raise UserError(f"{path}: the {len(it.positions)} steps of {it.name} are too few to split")
    valid, last = (max(getattr(settings, it), SHORTEST / used) for it in ("valid", missing[-1]))
    blocks = split_in_time(len(it.positions), valid, last, GAP)
    if len(missing) == 1:
        blocks = {"train": range(blocks["valid"].stop), missing[0]: blocks["test"]}
    for split, block in blocks.items():
        name, frames = f"{it.name}_from_{block.start}", it.positions[block.start : block.stop]
        yield split, replace(it, name=name, positions=frames)
