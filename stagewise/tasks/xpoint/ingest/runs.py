"""Runs of complete frames, from any file or folder that holds a magnetic field."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, starmap
from pathlib import Path

from stagewise.core.console import UserError, flag, listed, progress, say
from stagewise.core.parallel import threaded_map
from stagewise.tasks.xpoint.field.frame import Frame, Grid, Run, periodic_axes, periodic_name
from stagewise.tasks.xpoint.field.store import FrameStore, is_store
from stagewise.tasks.xpoint.ingest.catalog import Entry, catalog, is_chosen, nothing_chosen
from stagewise.tasks.xpoint.ingest.layouts import Layout, allowed_layouts, arranged, settle_layout
from stagewise.tasks.xpoint.ingest.raw import RawFrame, completed, settle_grid
from stagewise.tasks.xpoint.ingest.snapshots import Snapshot, field_file
from stagewise.tasks.xpoint.readers.contents import Contents, size_name
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.readers.registry import Reader, is_folder


def open_runs(sources: Sequence[Path], options: Reading) -> list[Run]:
    """Open the sources' runs. A frame names its file by the path below their common folder."""
    absolute = [Path(os.path.abspath(source)) for source in sources]
    base = Path(os.path.commonpath([path if is_folder(path) else path.parent for path in absolute]))
    stores = [source for source in sources if is_store(source)]
    others = [source for source in sources if source not in stores]

    runs = []
    for store in stores:
        runs += _stored_runs(store, options)
    for name, entries in catalog(others, options):
        files = frozenset(path for entry in entries for path in entry.file.paths)
        runs.append(Run(name, len(entries), partial(_read_run, entries, base, options), files))

    seen: Counter[str] = Counter()  # as `a/diags` and `b/diags` have one name
    for place, run in enumerate(runs):
        seen[run.name] += 1
        if seen[run.name] > 1:
            runs[place] = replace(run, name=f"{run.name} ({seen[run.name]})")
    return runs


def run_in_memory(name: str, contents: Contents, options: Reading) -> Run:
    if options.pattern != "*":
        raise UserError("--pattern chooses among files, and does not apply to arrays")
    reader = Reader(lambda _path, _options: nullcontext(contents), suffixes=())
    file = field_file(Path(name), reader, options)
    entries = [
        Entry(file, name, number, position)
        for number, position in enumerate(file.positions)
        if is_chosen(name, number, options)
    ]
    if not entries:
        raise nothing_chosen(file.path, options)
    return Run(name, len(entries), partial(_read_run, entries, Path(), options))


def each_frame(runs: Sequence[Run], label: str) -> Iterator[tuple[str, Frame]]:
    """Yield (run, frame) pairs behind a progress bar, and then say how each run was read."""
    pairs = ((run.name, frame) for run in runs for frame in run.frames())
    readings: dict[str, dict[str, None]] = defaultdict(dict)
    for run, frame in progress(pairs, label, sum(run.count for run in runs)):
        readings[_in_words(frame)][run] = None
        yield run, frame
    for reading, names in readings.items():
        say(f"read {listed(names)}: {reading}")


def _in_words(frame: Frame) -> str:
    grid = frame.grid
    parts = [frame.reading]
    for axis, in_file in zip("xy", frame.plane, strict=True):
        if axis != in_file:
            parts.append(f"our {axis} is its {in_file}")
    if (*grid.origin, *grid.spacing) == (0, 0, 1, 1):
        parts.append("x and y count cells")
    parts.append(size_name(grid.shape) + ("" if frame.masked is None else ", partly masked"))
    parts.append(f"periodic axes: {periodic_name(grid.periodic)}")
    return "; ".join(parts)


def _read_run(entries: list[Entry], base: Path, options: Reading) -> Iterator[Frame]:
    """Read a run's frames. The layout and the periodic axes are settled once for each kind."""
    # A first frame may be too plain for its order or walls to show, so two more have a say.
    probed = sorted({0, len(entries) // 2, len(entries) - 1})
    probes = dict(zip(probed, _read([entries[place] for place in probed], options), strict=True))
    others = _read([entry for place, entry in enumerate(entries) if place not in probed], options)
    probe_kinds = {place: _kind(probe, options) for place, probe in probes.items()}
    layouts: dict[object, Layout] = {}
    grids: dict[Grid, Grid] = {}

    def settled(place: int, entry: Entry) -> tuple[RawFrame, Grid, str, int]:
        snapshot = probes.pop(place) if place in probed else next(others)
        kind = _kind(snapshot, options)
        alike = [probe for later, probe in probes.items() if probe_kinds[later] == kind]
        if kind not in layouts:
            layouts[kind] = settle_layout([snapshot, *alike], options)
        raw = arranged(snapshot, layouts[kind], options)
        if raw.grid not in grids:
            raw_probes = (arranged(probe, layouts[kind], options) for probe in alike)
            on_this_grid = [probe for probe in raw_probes if probe.grid == raw.grid]
            grids[raw.grid] = settle_grid([raw, *on_this_grid], options.periodic)
        file = Path(os.path.relpath(entry.file.path, base)).as_posix()
        return raw, grids[raw.grid], file, entry.number

    at_once = Grid(probes[0].leader.values.shape).frames_at_once
    ready = starmap(settled, enumerate(entries))  # which, unlike a generator, holds no snapshot
    yield from threaded_map(lambda parts: completed(*parts), ready, at_once)


def _kind(snapshot: Snapshot, options: Reading) -> object:
    """Make a key that is equal for snapshots which can share a layout."""
    shapes = [(role, slab.values.shape) for role, slab in snapshot.fields.items()]
    return *shapes, *allowed_layouts(snapshot, options)


def _read(entries: list[Entry], options: Reading) -> Iterator[Snapshot]:
    """Read the entries' snapshots, opening a file once for all that follow one another in it."""
    for file, together in groupby(entries, key=lambda entry: entry.file):
        yield from file.read([entry.position for entry in together], options)


def _stored_runs(path: Path, options: Reading) -> list[Run]:
    def read(run: str, numbers: list[int]) -> Iterator[Frame]:
        with FrameStore(path) as store:
            for number in numbers:
                frame = store.frame(run, number, options.sample)
                if options.periodic != "auto":
                    grid = replace(frame.grid, periodic=periodic_axes(options.periodic))
                    frame = replace(frame, grid=grid)
                yield frame

    for name in ("names", "plane", "order", "staggered", "ghosts"):
        if getattr(options, name) != Reading.model_fields[name].default:
            raise UserError(
                f"{path}: is a store, which is in order already; leave {flag(name)} out"
            )
    runs = []
    with FrameStore(path) as store:
        for name, stored in store.runs.items():
            files = stored.files.items()
            numbers = [number for number, file in files if is_chosen(file, number, options)]
            if numbers:
                runs.append(Run(name, len(numbers), partial(read, name, numbers)))
    if not runs:
        raise nothing_chosen(path, options)
    return runs
