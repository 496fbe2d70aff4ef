"""Which files of a folder are frames, and which frames make up a run."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from stages.console import UserError, counted, listed, note
from stages.formats.arrays import hdf5
from stages.formats.files.names import natural_key
from stages.xpoint.field.ranges import frame_range
from stages.xpoint.field.store import is_store
from stages.xpoint.ingest.numbering import number_names
from stages.xpoint.ingest.options import Reading
from stages.xpoint.ingest.raw import FieldFile, NoFieldError
from stages.xpoint.ingest.read_arrays import CACHE_FILE, array_file
from stages.xpoint.ingest.read_gkeyll import FIELD_FILE, gkeyll_file

READABLE = "npz, HDF5 and .gkyl files, and reconClassifier's cache folders"


@dataclass(frozen=True)
class Entry:
    """Frame `number` of a run, which is at `position` in its file."""

    path: Path
    file: FieldFile
    series: str
    number: int
    position: int = 0


def catalog(sources: Sequence[Path], options: Reading) -> list[tuple[str, list[Entry]]]:
    """List the chosen frames of files and folders, in order, with the name of their run."""
    runs: list[tuple[str, list[Entry]]] = []
    siblings = defaultdict(list)  # numbered together, so that `run/*.npz` reads as `run` does
    for source in dict.fromkeys(sources):
        if not source.exists():
            raise UserError(f"{source}: no such file or folder")
        if not source.is_dir():
            siblings[source.parent].append(source)
        elif found := [run for run in _folder_runs(source, options).items() if run[1]]:
            runs += found
        else:
            raise nothing_chosen(source, options)
    for folder, files in siblings.items():
        matching = [path for path in files if is_chosen(path.as_posix(), None, options)]
        matching.sort(key=lambda path: natural_key(path.name))
        name = files[0].stem if len(files) == 1 else folder.resolve().name
        runs += _by_series(folder, name, _entries(matching, options, passed_over=None)).items()
    if sources and not any(entries for _, entries in runs):
        raise nothing_chosen(sources[0], options)
    return [run for run in runs if run[1]]


def is_chosen(name: str, number: int | None, options: Reading) -> bool:
    """Tell whether the pattern takes this path, and the range this frame number if it is known."""
    in_range = not options.frames or number is None or number in frame_range(options.frames)
    return in_range and any(fnmatchcase(n, options.pattern) for n in (name, Path(name).name))


def nothing_chosen(source: Path, options: Reading) -> UserError:
    limits = [f"matches the pattern {options.pattern!r}"] if options.pattern != "*" else []
    limits += [f"is in the range {options.frames}"] if options.frames else []
    if limits:
        return UserError(f"{source}: holds no frame that {' and '.join(limits)}")
    return UserError(f"{source}: holds no frames of a magnetic field; stagewise reads {READABLE}")


def folders(source: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield every folder from `source` down with its files, in order, leaving hidden ones out."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, subfolders, names in os.walk(source, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = _visible(subfolders)
        yield Path(folder), [Path(folder, name) for name in _visible(names)]


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=natural_key)


def _folder_runs(source: Path, options: Reading) -> dict[str, list[Entry]]:
    runs: dict[str, list[Entry]] = {}
    passed_over: list[Path] = []
    for folder, files in folders(source):
        files = [p for p in files if is_chosen(p.relative_to(source).as_posix(), None, options)]
        entries = _entries(files, options, passed_over)
        name = folder.relative_to(source).as_posix() if folder != source else source.resolve().name
        name += "/." if name in runs else ""  # a sub-folder named as the source itself
        runs |= _by_series(folder, name, entries)
    if passed_over:
        names = listed(path.relative_to(source).as_posix() for path in sorted(passed_over))
        note(f"{source}: passed over {counted(len(passed_over), 'file')} with no frame: {names}")
    return runs


def _by_series(folder: Path, name: str, entries: list[Entry]) -> dict[str, list[Entry]]:
    series = defaultdict(list)
    for entry in entries:
        series[entry.series].append(entry)
    if len(series) < 2 or len({entry.number for entry in entries}) == len(entries):
        return {name: entries}
    note(f"{folder}: frame numbers do not tell its files apart; taking as runs {listed(series)}")
    return {f"{name}/{key}": members for key, members in series.items()}


def _entries(
    paths: Sequence[Path], options: Reading, passed_over: list[Path] | None
) -> list[Entry]:
    """List one folder's frames. Without `passed_over`, the user named each file as a frame."""
    named = passed_over is None
    candidates = [path for path in paths if named or may_hold_frames(path)]
    others = [path for path in set(paths) - set(candidates) if not is_companion(path)]
    numbered = number_names([path.stem for path in candidates])
    entries, stacked = [], 0
    for path in candidates:
        series, number = numbered[path.stem]
        if gkeyll := FIELD_FILE.fullmatch(path.name):
            series, number = f"{gkeyll[1] or ''}field_#", int(gkeyll[2])
        try:
            file = _open(path, options)
        except UserError as error:
            if not named and isinstance(error, NoFieldError):
                others.append(path)
            elif is_chosen(path.name, number, options):
                raise
            continue
        if file.stack:  # stacks in one folder continue one another
            entries += [Entry(path, file, series, stacked + n, n) for n in range(file.stack)]
            stacked += file.stack
        else:
            entries.append(Entry(path, file, series, -1 if number is None else number))
    if passed_over is not None:
        passed_over += others
    entries = _number_the_rest(entries)
    wanted = frame_range(options.frames or "0-")
    return sorted((entry for entry in entries if entry.number in wanted), key=lambda e: e.number)


def _number_the_rest(entries: list[Entry]) -> list[Entry]:
    """Number the files that have no number after the others; by themselves, each is frame 0."""
    last = max((entry.number for entry in entries), default=-1)
    numbers = count(last + 1, step=last >= 0)
    return [replace(e, number=next(numbers)) if e.number < 0 else e for e in entries]


def may_hold_frames(path: Path) -> bool:
    """Judge a file by its name alone, so that a run's huge species files are never opened."""
    if cached := CACHE_FILE.fullmatch(path.name):
        return cached[2] == "psi"
    return bool(FIELD_FILE.fullmatch(path.name)) or path.suffix.lower() in (".npz", *hdf5.SUFFIXES)


def is_companion(path: Path) -> bool:
    """Tell whether a file is read along with the frames."""
    cached = CACHE_FILE.fullmatch(path.name)
    return path.with_name(f"{cached[1]}_psi.npy").exists() if cached else path.suffix == ".json"


def _open(path: Path, options: Reading) -> FieldFile:
    if path.suffix.lower() == ".gkyl":
        return gkeyll_file(path, options)
    if not may_hold_frames(path):
        raise NoFieldError(f"{path}: is not a kind of file that holds frames; use {READABLE}")
    if is_store(path):
        raise NoFieldError(f"{path}: is a store made from other frames")
    return array_file(path)
