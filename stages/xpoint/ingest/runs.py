"""Runs of complete frames, from any file or folder that holds a magnetic field."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from stages.console import UserError, listed, progress, say, warn
from stages.formats.files.parallel import threaded_map
from stages.xpoint.field import physics
from stages.xpoint.field.frame import Frame, Grid, Run, periodic_axes, periodic_name
from stages.xpoint.field.store import FrameStore, is_store
from stages.xpoint.ingest.boundaries import settle_grid
from stages.xpoint.ingest.catalog import Entry, catalog, is_chosen, nothing_chosen
from stages.xpoint.ingest.options import Reading
from stages.xpoint.ingest.raw import RawFrame


def open_runs(sources: Sequence[Path], options: Reading) -> list[Run]:
    """Open the sources' runs. A frame names its file by the path below their common folder."""
    absolute = [Path(os.path.abspath(source)) for source in sources]
    base = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in absolute]))
    stores = list(filter(is_store, sources))
    return [
        *(run for store in stores for run in _stored_runs(store, options)),
        *(
            Run(name, len(entries), partial(_read_run, entries, base, options.periodic))
            for name, entries in catalog([s for s in sources if s not in stores], options)
        ),
    ]


def each_frame(runs: Sequence[Run], label: str) -> Iterator[tuple[str, Frame]]:
    """Yield (run, frame) pairs behind a progress bar, and then say which axes were periodic."""
    pairs = ((run.name, frame) for run in runs for frame in run.frames())
    boundaries: dict[str, dict[str, None]] = defaultdict(dict)
    for run, frame in progress(pairs, label, sum(run.count for run in runs)):
        grid = frame.grid
        in_cells = "; x and y count cells" if (*grid.origin, *grid.spacing) == (0, 0, 1, 1) else ""
        boundaries[periodic_name(grid.periodic) + in_cells][run] = None
        yield run, frame
    for axes, names in boundaries.items():
        say(f"periodic axes: {axes} ({listed(names)})")


def _read_run(entries: list[Entry], base: Path, periodic: str) -> Iterator[Frame]:
    # A first frame may be too plain to show its walls, so the middle and last have a say.
    places = sorted({0, len(entries) // 2, len(entries) - 1})
    probes = dict(zip(places, _read([entries[place] for place in places]), strict=True))
    others = _read([entry for place, entry in enumerate(entries) if place not in places])
    grids: dict[Grid, Grid] = {}

    def settled() -> Iterator[tuple[Entry, RawFrame, Grid]]:
        for place, entry in enumerate(entries):
            raw = probes.pop(place) if place in places else next(others)
            if raw.grid not in grids:
                alike = [probe for probe in probes.values() if probe.grid == raw.grid]
                grids[raw.grid] = settle_grid([raw, *alike], periodic)
                _warn_if_transposed(entry.path, raw)
            yield entry, raw, grids[raw.grid]

    at_once = probes[0].grid.frames_at_once
    yield from threaded_map(lambda parts: _complete(base, *parts), settled(), at_once)


def _read(entries: list[Entry]) -> Iterator[RawFrame]:
    for file, together in groupby(entries, key=lambda entry: entry.file):
        yield from file.read([entry.position for entry in together])


def _complete(base: Path, entry: Entry, raw: RawFrame, grid: Grid) -> Frame:
    """Derive whichever of ψ, B and Jz the file lacks."""
    fields = {name: values[: grid.shape[0], : grid.shape[1]] for name, values in raw.fields.items()}
    if "bx" not in fields:
        fields["bx"], fields["by"] = physics.field_from_flux(fields["psi"], grid)
    if "psi" not in fields:
        fields["psi"] = physics.flux_from_field(fields["bx"], fields["by"], grid)
    if "jz" not in fields:
        fields["jz"] = physics.current(fields["bx"], fields["by"], grid)
    limits = np.finfo(np.float32)
    largest = {name: physics.largest(values) for name, values in fields.items()}
    for name in fields:
        vanishes = name == "bx" and 0 < max(largest["bx"], largest["by"]) < float(limits.tiny) * 1e6
        if largest[name] > float(limits.max) or vanishes:
            raise UserError(f"{entry.path}: {name} is out of float32's range; use other units")
    single = {name: values.astype(np.float32) for name, values in fields.items()}
    file = Path(os.path.relpath(entry.path, base)).as_posix()
    return Frame(file, entry.number, raw.time, grid, **single)


def _warn_if_transposed(path: Path, raw: RawFrame) -> None:
    """Warn of arrays saved as [y, x], which on a square grid only the divergence shows."""
    if "bx" in raw.fields:
        bx, by = raw.fields["bx"], raw.fields["by"]
        as_given = physics.rms(physics.divergence(bx, by, raw.grid))
        if physics.rms(physics.divergence(bx.T, by.T, raw.grid)) < as_given / 2:
            warn(f"{path}: B is free of divergence only if transposed; arrays must be [x, y]")


def _stored_runs(path: Path, options: Reading) -> list[Run]:
    def read(run: str, numbers: list[int]) -> Iterator[Frame]:
        with FrameStore(path) as store:
            for number in numbers:
                frame = store.frame(run, number)
                if options.periodic != "auto":
                    grid = replace(frame.grid, periodic=periodic_axes(options.periodic))
                    frame = replace(frame, grid=grid)
                yield frame

    with FrameStore(path) as store:
        chosen = {
            name: [number for number, file in run.files.items() if is_chosen(file, number, options)]
            for name, run in store.runs.items()
        }
    if not any(chosen.values()):
        raise nothing_chosen(path, options)
    return [Run(run, len(its), partial(read, run, its)) for run, its in chosen.items() if its]
