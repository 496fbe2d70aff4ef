"""What patchify stores and the models read: the split of the frames, and patches of their features.

The features are Bx, By and Jz, without units. ψ is left out: its value at a place depends on the
whole frame and on a gauge, and its slopes are B.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np

from stagewise.core.console import UserError
from stagewise.core.files import Format, read_at, write_text
from stagewise.core.splits import SPLITS, Split
from stagewise.io.arrays import open_hdf5
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, current, rms, with_field
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, SPLIT
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.store import FrameStore, Key

MOST_CELLS = 2**24  # in the frames that a threshold or a rival is tuned on
FORMAT = Format("stagewise.patches", 1)
DESCRIPTION = (
    "Groups train and valid. features is [patch, (bx, by, jz), x, y], without units. Patch n has "
    "the X-points points[first_point[n] : first_point[n + 1]], as indices into it. Its middle "
    "lies at the indices centre[n] of the frame that run[n] and frame[n] name."
)
WRITTEN_AT_ONCE = 64


T = TypeVar("T")


@dataclass(frozen=True)
class Unit:
    """Frames that count as one independent sample: a run, or a block of time in one."""

    name: str
    run: str
    frames: list[int]
    twins: int = 0  # in valid and test: how many of the frames have their field in train too


Units = dict[Split, list[Unit]]


def frame_keys(units: Iterable[Unit]) -> list[Key]:
    return [(unit.run, number) for unit in units for number in unit.frames]


def write_split(path: Path, units: Units) -> None:
    plain = {split: [asdict(unit) for unit in units[split]] for split in SPLITS}
    write_text(path, json.dumps(plain, indent=1))


@dataclass(frozen=True)
class Labelled:
    """A whole frame with its X-points, as fractional indices (n, 2)."""

    run: str
    frame: Frame
    points: Array

    def rng(self) -> np.random.Generator:
        """Seed the frame's noise: the same for every model, whatever else is in the split."""
        return np.random.default_rng([zlib.crc32(self.run.encode()), self.frame.number])

    def with_noise(self, noise: Array) -> Frame:
        """Add (2, nx, ny) to the frame's B."""
        return with_field(self.frame, np.stack([self.frame.bx, self.frame.by]) + noise)


class LabelledSplit:
    """The whole frames of one split, read as they are reached."""

    def __init__(self, split: Split) -> None:
        stored = json.loads(SPLIT.read_text(encoding="utf-8"))[split]
        units, labels = [Unit(**unit) for unit in stored], read_labels(LABELS)
        self.units = {unit.name: frame_keys([unit]) for unit in units}
        self.labels = {key: labels[key] for key in frame_keys(units)}
        self.twin_share = sum(unit.twins for unit in units) / len(self.labels)

    def frames(self, keys: Iterable[Key] | None = None) -> Iterator[Labelled]:
        """Yield these frames, or else all."""
        with FrameStore(FRAMES) as store:
            for run, number in self.labels if keys is None else keys:
                yield Labelled(run, store.frame(run, number), self.labels[run, number])

    def sample(self) -> list[Labelled]:
        """Read the frames or, if they have over MOST_CELLS, as many as fit, evenly spaced."""
        with FrameStore(FRAMES) as store:
            cells = sum(math.prod(store.runs[run].grid.shape) for run, _ in self.labels)
        return list(self.frames(list(self.labels)[:: math.ceil(cells / MOST_CELLS)]))

    def map(self, work: Callable[[Labelled], T]) -> Iterator[T]:
        """Do `work` on every frame, on all cores."""

        def on_frame(key: Key, frame: Frame) -> T:
            return work(Labelled(key[0], frame, self.labels[key]))

        with FrameStore(FRAMES) as store:
            yield from store.map_frames(on_frame, self.labels)


def component_weights(grid: Grid) -> Array:
    """Return the factors that make Bx and By the slopes of ψ per cell, up to a common one.

    The weighted field is the one that the same ψ has on square cells.
    """
    return np.array(grid.spacing[::-1]) / np.abs(grid.spacing).max()


def features(bx: Array, by: Array, grid: Grid) -> Array:
    """Return B on square cells of side 1 with an rms of 1, and its Jz, as (3, nx, ny) float32."""
    weights = component_weights(grid)
    strength = np.hypot(*(weights * (rms(bx), rms(by)))) / np.sqrt(2)
    field = np.stack([bx, by], dtype=np.float32)
    field *= (weights / (strength or 1))[:, None, None]
    return with_current(field, Grid(grid.shape, periodic=grid.periodic))


def with_current(field: Array, grid: Grid) -> Array:
    """Add Jz to B (2, nx, ny), as a third channel."""
    return np.concatenate([field, current(field[0], field[1], grid)[None]])


def noise_scales(bx: Array, by: Array, grid: Grid) -> Array:
    """Return the size in `features` of noise on Bx and on By that is as strong as B."""
    weights, sizes = component_weights(grid), (rms(bx), rms(by))
    return np.abs(weights) * np.hypot(*sizes) / (np.hypot(*(weights * sizes)) or 1)


@dataclass(frozen=True)
class Patch:
    features: Array  # (3, size, size)
    points: Array  # (n, 2), as indices into the patch
    noise_scales: Array  # (2,), of its frame


def write_patches(
    group: h5py.Group, patches: Iterable[tuple[Patch, Key, Array]], count: int, size: int
) -> None:
    """Store `count` patches, each with its frame and centre, holding only a few at a time."""
    stored = group.create_dataset("features", (count, 3, size, size), "f4")
    points: list[Array] = []
    scales, keys, centres = [], [], []
    remaining = iter(patches)
    while batch := list(islice(remaining, WRITTEN_AT_ONCE)):
        stored[len(points) : len(points) + len(batch)] = [patch.features for patch, _, _ in batch]
        for patch, key, centre in batch:
            points.append(patch.points)
            scales.append(patch.noise_scales)
            keys.append(key)
            centres.append(centre)
    group["points"] = np.concatenate(points, dtype="f4")
    group["first_point"] = np.cumsum([0, *map(len, points)])
    group["noise_scales"] = np.array(scales, dtype="f4")
    group["run"] = np.array([run.encode() for run, _ in keys])
    group["frame"] = [number for _, number in keys]
    group["centre"] = np.array(centres, dtype="f4")


class PatchStore:
    """One split's patches, read as they are asked for, from any process.

    The features lie end to end in the file, where a plain read takes a tenth of h5py's time.
    """

    def __init__(self, path: Path, split: str) -> None:
        self._path, self._split = path, split
        with open_hdf5(path, FORMAT) as file:
            group = file[split]
            self._points = group["points"][()]
            self._first_point = group["first_point"][()]
            self._noise_scales = group["noise_scales"][()]
            self._shape = group["features"].shape[1:]
            self._offset = group["features"].id.get_offset()
        if self._offset is None:
            raise UserError(f"{path}: has been repacked; `dvc repro --force patchify` mends it")
        self.size: int = self._shape[-1]

    def __len__(self) -> int:
        return len(self._noise_scales)

    def __getitem__(self, index: int) -> Patch:
        length = 4 * math.prod(self._shape)
        data = read_at(self._path, self._offset + index * length, length)
        values = np.frombuffer(data, "f4").reshape(self._shape)
        points = self._points[self._first_point[index] : self._first_point[index + 1]]
        return Patch(values, points, self._noise_scales[index])

    def places(self) -> tuple[list[Key], Array]:
        """Read each patch's frame, and the indices (n, 2) of its middle there."""
        with open_hdf5(self._path, FORMAT) as file:
            group = file[self._split]
            if "centre" not in group:
                raise UserError(
                    f"{self._path}: does not say where its patches lie, which model.target: field "
                    "needs; `dvc repro --force patchify` mends it"
                )
            runs = [name.decode() for name in group["run"][()]]
            return list(zip(runs, group["frame"][()].tolist(), strict=True)), group["centre"][()]
