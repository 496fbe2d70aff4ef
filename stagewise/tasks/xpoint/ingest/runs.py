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
from stagewise.tasks.xpoint.ingest.boundaries import settle_grid
from stagewise.tasks.xpoint.ingest.catalog import Entry, catalog, is_chosen, nothing_chosen
from stagewise.tasks.xpoint.ingest.layouts import Layout, allowed_layouts, arranged
from stagewise.tasks.xpoint.ingest.orientation import settle_layout
from stagewise.tasks.xpoint.ingest.raw import RawFrame, completed
from stagewise.tasks.xpoint.ingest.snapshots import Snapshot, field_file
from stagewise.tasks.xpoint.readers.contents import Contents, size_name
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.readers.registry import Reader, is_folder


def open_runs(sources: Sequence[Path], options: Reading) -> list[Run]:
    """Open the sources' runs. A frame names its file by the path below their common folder."""
    absolute = [Path(os.path.abspath(source)) for source in sources]
    base = Path(os.path.commonpath([it if is_folder(it) else it.parent for it in absolute]))
    stores = list(filter(is_store, sources))
    runs = [
        *(run for store in stores for run in _stored_runs(store, options)),
        *(
            Run(name, len(entries), partial(_read_run, entries, base, options), _files(entries))
            for name, entries in catalog([s for s in sources if s not in stores], options)
        ),
    ]
    seen: Counter[str] = Counter()  # as `a/diags` and `b/diags` have one name
    for place, run in enumerate(runs):
        seen[run.name] += 1
        if seen[run.name] > 1:
            runs[place] = replace(run, name=f"{run.name} ({seen[run.name]})")
    return runs


def _files(entries: list[Entry]) -> frozenset[Path]:
    return frozenset(path for entry in entries for path in (entry.path, *entry.file.parts))


def run_in_memory(name: str, contents: Contents, options: Reading) -> Run:
    """Take arrays as the one file of a run."""
    if options.pattern != "*":
        raise UserError("--pattern chooses among files, and does not apply to arrays")
    file = field_file(Path(name), Reader(lambda *_: nullcontext(contents), ()), options)
    numbered = ((n, at) for n, at in enumerate(file.positions) if is_chosen(name, n, options))
    if not (entries := [Entry(file, name, *it) for it in numbered]):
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
    grid, parts = frame.grid, [frame.reading]
    parts += [f"our {a} is its {b}" for a, b in zip("xy", frame.plane, strict=True) if a != b]
    parts += ["x and y count cells"] * ((*grid.origin, *grid.spacing) == (0, 0, 1, 1))
    parts.append(size_name(grid.shape) + ("" if frame.masked is None else ", partly masked"))
    return "; ".join([*parts, f"periodic axes: {periodic_name(grid.periodic)}"])


def _read_run(entries: list[Entry], base: Path, options: Reading) -> Iterator[Frame]:
    # A first frame may be too plain for its order or walls to show, so two more have a say.
    places = sorted({0, len(entries) // 2, len(entries) - 1})
    probes = dict(zip(places, _read([entries[it] for it in places], options), strict=True))
    others = _read([entry for place, entry in enumerate(entries) if place not in places], options)
    layouts: dict[object, Layout] = {}
    grids: dict[Grid, Grid] = {}

    def kind(snapshot: Snapshot) -> object:
        shapes = ((role, it.values.shape) for role, it in snapshot.fields.items())
        return *shapes, *allowed_layouts(snapshot, options)

    kinds = {place: kind(probe) for place, probe in probes.items()}

    def settled(place: int, entry: Entry) -> tuple[RawFrame, Grid, str, int]:
        snapshot = probes.pop(place) if place in places else next(others)
        own = kind(snapshot)
        alike = [probe for at, probe in probes.items() if kinds[at] == own]
        if own not in layouts:
            layouts[own] = settle_layout([snapshot, *alike], options)
        if (raw := arranged(snapshot, layouts[own], options)).grid not in grids:
            raws = (arranged(probe, layouts[own], options) for probe in alike)
            on_it = [raw, *(it for it in raws if it.grid == raw.grid)]
            grids[raw.grid] = settle_grid(on_it, options.periodic)
        file = Path(os.path.relpath(entry.path, base)).as_posix()
        return raw, grids[raw.grid], file, entry.number

    at_once = Grid(probes[0].leader.values.shape).frames_at_once
    ready = starmap(settled, enumerate(entries))  # which, unlike a generator, holds no snapshot
    yield from threaded_map(lambda parts: completed(*parts), ready, at_once)


def _read(entries: list[Entry], options: Reading) -> Iterator[Snapshot]:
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
    with FrameStore(path) as store:
        chosen = {
            name: [number for number, file in run.files.items() if is_chosen(file, number, options)]
            for name, run in store.runs.items()
        }
    if not any(chosen.values()):
        raise nothing_chosen(path, options)
    return [Run(run, len(its), partial(read, run, its)) for run, its in chosen.items() if its]
