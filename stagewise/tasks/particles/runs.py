"""Finding the runs among a simulator's dumps, and joining each one's frames into a trajectory."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stagewise.core.console import UserError, counted, listed, note, working_on
from stagewise.io.paths import files_below
from stagewise.io.text import PACKED_SUFFIXES
from stagewise.tasks.particles.box import AXES, MARGIN, Array, Box, format_bounds
from stagewise.tasks.particles.checks import checked_trajectory, require_steady_rows
from stagewise.tasks.particles.dumps import (
    LAMMPS_SUFFIXES,
    XYZ_SUFFIXES,
    Frame,
    is_dump,
    plain_suffix,
    read_frames,
)
from stagewise.tasks.particles.trajectories import Properties, Trajectory

Runs = dict[str, list[Path]]  # each one's files in order, by its name with any folders

STYLES = "", "u", "s", "su"  # of coordinates, as in x and xu: unwrapped, scaled, or both
LABELS = "typelabel", "element", "species"
PHYSICAL = re.compile(
    r"radius|radii|diameter|mass(es)?|density|q|(initial_)?charges?|mu|d_\w+", re.I
)
NO_PROPERTY = re.compile(r"id|mol|proc(p1)?|type|[xyz]s?u?|[ivf][xyz]|(vel\w*|forces?)\[\d\]")
SAME_PLACE = 1e-5  # of the particles' extent, for a frame that was written twice
EVIDENT = 0.9  # the share of atoms that must be plain to follow in a dump without ids
EVEN = 1e-3  # of the interval, for times that were rounded


def find_runs(source: Path) -> Runs:
    """List the runs in a file, or in a folder and those below it."""
    if source.is_file():
        return {_run_name(Path(source.name)): [source]} if is_dump(source) else {}
    dumps = [path for path in files_below(source) if is_dump(path)]
    # An XYZ file beside LAMMPS's dumps is their input, or a copy of one.
    chosen = [path for path in dumps if plain_suffix(path) not in XYZ_SUFFIXES] or dumps
    runs: Runs = {}
    series = defaultdict[str, list[tuple[int, Path]]](list)  # of files with one frame each
    for path in chosen:
        name, frames = _run_name(path.relative_to(source)), [*islice(read_frames(path, True), 2)]
        numbers = [*re.compile(r"\d+").finditer(name, name.rfind("/") + 1)]
        if len(frames) > 1:
            _add_run(runs, name, [path])
        elif numbers:
            timesteps = [frame.timestep for frame in frames]
            number = ([found for found in numbers if int(found[0]) in timesteps] or numbers)[-1]
            rest = name[: number.start()].rstrip("._-") + name[number.end() :]
            series[rest.strip("/") or source.resolve().name].append((int(number[0]), path))
    for name, numbered in series.items():
        if len(numbered) > 1:
            _add_run(runs, name, [path for _, path in sorted(numbered)])
    if unused := sorted(set(dumps).difference(*runs.values())):
        cause = "a single frame is no run, and dumps go before XYZ"
        note(f"passed over {listed(map(str, unused))}: {cause}")
    return runs


def _run_name(path: Path) -> str:
    for suffixes in (PACKED_SUFFIXES, (*LAMMPS_SUFFIXES, *XYZ_SUFFIXES)):
        if path.suffix.lower() in suffixes:
            path = path.with_suffix("")
    return path.as_posix()


def _add_run(runs: Runs, name: str, paths: list[Path]) -> None:
    if name in runs:
        raise UserError(f"{paths[0]} and {runs[name][0]} are both the run {name}; keep one of them")
    runs[name] = paths


def read_run(name: str, paths: Sequence[Path], wanted: Collection[str] = ()) -> Trajectory:
    """Read a run. Its properties are the physical and the `wanted` columns that are constant."""
    working_on(paths[0])
    where = f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else str(paths[0])
    frames = [_sorted_by_id(frame) for path in paths for frame in read_frames(path)]
    if not frames:
        raise UserError(f"{where}: holds no whole frame")
    _require_same_atoms(where, frames)
    frames = _without_repeats(where, frames)
    first, positions = frames[0].atoms, np.array([_positions(where, frame) for frame in frames])
    if positions.shape[2] == 3 and not np.ptp(positions[..., 2]):
        positions = positions[..., :2]
    box = _box(where, frames, positions.shape[2])
    if box and _are_unwrapped(positions, box):
        positions = box.wrapped(positions)

    columns = first.dtype.names or ()
    constant = {
        column: first[column].copy()
        for column in columns
        if all(np.array_equal(frame.atoms[column], first[column]) for frame in frames)
    }
    types, type_names = _types(where, columns, constant)
    run = checked_trajectory(where, name, positions, types, _properties(constant, wanted))
    if "id" not in columns:
        require_steady_rows(where, run.positions)
        if plain_suffix(paths[0]) not in XYZ_SUFFIXES:
            _require_evident_order(where, run.positions, box)
    return replace(
        run,
        box=box,
        times=_evenly_spaced(where, "time", [frame.time for frame in frames]),
        timesteps=_evenly_spaced(where, "timestep", [frame.timestep for frame in frames]),
        type_names=type_names,
        ids=first["id"].astype(np.int64) if "id" in columns else None,
        has_gns_types=False,
    )


def _columns(frame: Frame) -> tuple[str, ...]:
    return frame.atoms.dtype.names or ()


def _sorted_by_id(frame: Frame) -> Frame:
    if "id" not in _columns(frame):
        return frame
    return replace(frame, atoms=frame.atoms[frame.atoms["id"].argsort()])


def _require_same_atoms(where: str, frames: Sequence[Frame]) -> None:
    first = frames[0].atoms
    has_ids = "id" in _columns(frames[0])
    if has_ids and (first["id"][1:] == first["id"][:-1]).any():
        raise UserError(f"{where}: two atoms have the same id")
    for place, frame in enumerate(frames):
        if frame.atoms.dtype != first.dtype:
            cause = "has other columns than the first, or a value that is no number"
        elif len(frame.atoms) != len(first):
            cause = f"has {counted(len(frame.atoms), 'atom')}, and the first {len(first):,}"
        elif has_ids and not np.array_equal(frame.atoms["id"], first["id"]):
            cause = "has other ids than the first"
        else:
            continue
        when = f"frame {place}" if frame.timestep is None else f"timestep {frame.timestep}"
        raise UserError(f"{where}: {when} {cause}; a run must follow the same atoms throughout")


def _require_evident_order(where: str, positions: Array, box: Box | None) -> None:
    """LAMMPS reorders its atoms, so without ids most must be nearest to their own last place."""
    for old, new in pairwise(positions):
        tree = box.tree(old) if box else KDTree(old)
        nearest = tree.query(box.tree(new).data if box else new)[1]
        if (nearest == np.arange(len(new))).mean() < EVIDENT:
            raise UserError(
                f"{where}: has no ids, and its atoms move too far between frames to show that the "
                "rows keep their order; dump the column id too"
            )


def _without_repeats(where: str, frames: Iterable[Frame]) -> list[Frame]:
    """Where a restart writes frames again, keep the later, as the run goes on from those."""
    kept: list[Frame] = []
    for frame in frames:
        now = frame.timestep
        if kept and now is not None and now <= (kept[-1].timestep or 0):
            earlier = [place for place, old in enumerate(kept) if old.timestep == now]
            starts_anew = earlier == [0] and len(kept) > 1
            if not earlier or starts_anew or not _is_same(where, kept[earlier[0]], frame):
                raise UserError(
                    f"{where}: timestep {now} follows {kept[-1].timestep}, and does not continue "
                    "that run; give each run a file of its own"
                )
            note(f"{where}: restarts at timestep {now}; the frames written later are kept")
            del kept[earlier[0] :]
        kept.append(frame)
    return kept


def _is_same(where: str, earlier: Frame, later: Frame) -> bool:
    positions = _positions(where, earlier)
    moved = _positions(where, later) - positions
    if box := _box(where, [later], positions.shape[1]):
        moved = box.shortest(moved)
    return bool(abs(moved).max() <= SAME_PLACE * np.ptp(positions))


def _positions(where: str, frame: Frame) -> Array:
    """Give the positions [atom, axis] in the data's units."""
    columns = []
    for place, axis in enumerate(AXES):
        style = next((style for style in STYLES if axis + style in _columns(frame)), None)
        if style is None and axis == "z":
            break
        if style is None or frame.atoms[axis + style].dtype.kind != "f":
            raise UserError(f"{where}: has no numbers for {axis} in {listed(_columns(frame), 12)}")
        values = frame.atoms[axis + style]
        if "s" in style and frame.bounds is not None:
            lower, upper = frame.bounds[place]
            values = lower + values * (upper - lower)
        columns.append(values)
    return np.column_stack(columns)


def _are_unwrapped(positions: Array, box: Box) -> bool:
    outside = np.maximum(
        box.lower - positions.min(axis=(0, 1)), positions.max(axis=(0, 1)) - box.upper
    )
    return bool((outside > MARGIN * box.periods)[box.periodic].any())


def _box(where: str, frames: Sequence[Frame], dim: int) -> Box | None:
    """Give the first frame's box. A shrink-wrapped side follows the particles, so it is open."""
    bounds, sides = frames[0].bounds, frames[0].sides[:dim]
    if bounds is None or not sides:
        return None
    open_sides = [[side in "sm" for side in pair] for pair in sides]
    box = Box(bounds[:dim], [pair == "pp" for pair in sides], open_sides)
    for frame in frames:
        later = box.bounds if frame.bounds is None else frame.bounds[:dim]
        if not box.has_bounds(later) or frame.sides[:dim] not in (sides, []):
            raise UserError(
                f"{where}: the box changes from {format_bounds(box.bounds)} to "
                f"{format_bounds(later)}, as under a barostat; only a fixed box can be simulated"
            )
    return box


def _types(
    where: str, columns: Collection[str], constant: Mapping[str, NDArray[Any]]
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Give the types and their names. Names go before numbers, unless they merge some types."""
    present = [column for column in ("type", *LABELS) if column in columns]
    if changing := [column for column in present if column not in constant]:
        cause = "" if "id" in columns else ", or the rows change their order; add the column id"
        raise UserError(f"{where}: some atoms change their {changing[0]} during the run{cause}")
    if not present:
        return np.array(1), ()
    given = [constant[column] for column in present]
    types = max(given, key=lambda values: (len(np.unique(values)), values.dtype.kind == "U"))
    if types.dtype.kind != "U":
        return types, ()
    names, places = np.unique(types, return_inverse=True)
    return places + 1, tuple(names.tolist())


def _properties(constant: Mapping[str, NDArray[Any]], wanted: Collection[str]) -> Properties:
    return {
        column: values
        for column, values in sorted(constant.items())
        if values.dtype.kind == "f" and not NO_PROPERTY.fullmatch(column)
        if column in wanted or PHYSICAL.fullmatch(column)
    }


def _evenly_spaced(where: str, what: str, stated: Sequence[float | None]) -> NDArray[Any] | None:
    if None in stated:
        return None
    values = np.array(stated)
    intervals = np.diff(values)
    uneven = (abs(intervals - intervals[:1]) > EVEN * intervals[:1]) | (intervals <= 0)
    if uneven.any():
        place = uneven.argmax()
        raise UserError(
            f"{where}: the frames are not evenly spaced, as the {what} goes from {values[0]} to "
            f"{values[1]}, and from {values[place]} to {values[place + 1]}; keep a part that is"
        )
    return values
