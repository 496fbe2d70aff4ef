"""Split the frames, cut patches from train and valid, and balance those of train."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pydantic import Field

from stagewise.core.console import UserError
from stagewise.core.patches import Balancer
from stagewise.core.splits import Split
from stagewise.tasks.xpoint.dataset.features import features, noise_scales
from stagewise.tasks.xpoint.dataset.patches import Patch, Place
from stagewise.tasks.xpoint.dataset.split import Runs, Splitting, Unit, split_frames
from stagewise.tasks.xpoint.dataset.twins import field_digests, with_twins_counted, without_twins
from stagewise.tasks.xpoint.dataset.windows import Windows
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import FRAMES
from stagewise.tasks.xpoint.field.store import FrameStore, Key

SMALLEST_PATCH, USUAL_PATCH = 8, 64

Lattices = dict[Key, Windows]


class Patchify(Splitting):
    size: int | None = Field(
        None,
        ge=SMALLEST_PATCH,
        description=f"Side of a square patch, in cells; null is {USUAL_PATCH}, or what fits.",
    )
    stride: int = Field(4, ge=1, description="Cells between one possible patch and the next.")
    max_patches: int = Field(
        9000, ge=2, description="Most training patches to keep; validation gets a tenth as many."
    )
    empty_ratio: float | None = Field(
        0.25,
        ge=0,
        description="Empty patches kept per patch with an X-point; null does not balance.",
    )
    seed: int = Field(0, ge=0, description="Seed of the choice of patches. It moves no split.")


def in_words(counts: Sequence[int]) -> str:
    return f"{counts[0]:,} with X-points + {counts[1]:,} empty"


def patch_size(store: FrameStore, units: list[Unit], wanted: int | None) -> int:
    unit = min(units, key=lambda it: min(store.runs[it.run].grid.shape))
    stored = store.runs[unit.run]
    side = min(stored.grid.shape)
    size = wanted or min(max(side, SMALLEST_PATCH), USUAL_PATCH)
    if side < size:
        raise UserError(
            f"{stored.files[unit.frames[0]]}: the frame ({stored.grid}) is smaller than a "
            f"patch of {size}×{size}; "
            + (f"set patchify.size to {side}" if side >= SMALLEST_PATCH else "leave it out")
        )
    return size


def balancer(lattices: Lattices) -> Balancer[Key]:
    return Balancer.counting(list(lattices), lambda key: lattices[key].empty(), kinds=2)


def cut_patches(
    store: FrameStore, lattices: Lattices, chosen: Mapping[Key, list[int]]
) -> Iterator[tuple[Patch, Place]]:
    """Cut the chosen windows, holding a few frames at a time."""

    def prepare(key: Key, frame: Frame) -> tuple[Key, Array, Array]:
        field = frame.bx, frame.by, frame.grid
        return key, features(*field), noise_scales(*field)

    for key, values, scales in store.map_frames(prepare, chosen):
        windows = lattices[key]
        for window in chosen[key]:
            centre = windows.corner(window) + (windows.size - 1) / 2
            yield Patch(*windows.cut(values, window), scales), (key, centre)


def split_store(keys: Iterable[Key], settings: Splitting) -> tuple[dict[Split, list[Unit]], str]:
    with FrameStore(FRAMES) as store:
        digests = field_digests(store, keys)
    runs: Runs = {}
    for name, number in digests:
        runs.setdefault(name, []).append(number)
    if settings.drop_twins and not settings.test:
        runs = without_twins(runs, digests)
    units, left_out = split_frames(runs, settings, digests if settings.drop_twins else None)
    return with_twins_counted(units, digests), left_out
