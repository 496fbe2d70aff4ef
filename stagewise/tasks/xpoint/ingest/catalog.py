"""Which files of a folder are frames, how they are numbered, and which make up a run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, count, repeat
from pathlib import Path
from typing import NamedTuple

from stagewise.core.console import UserError, counted, listed, note
from stagewise.io import arrays
from stagewise.io.paths import natural_key
from stagewise.tasks.xpoint.field.ranges import frame_range
from stagewise.tasks.xpoint.ingest.snapshots import FieldFile, Position, field_file
from stagewise.tasks.xpoint.readers.array_files import siblings
from stagewise.tasks.xpoint.readers.contents import NoFieldError
from stagewise.tasks.xpoint.readers.gkeyll import FIELD_FILE
from stagewise.tasks.xpoint.readers.hdf5_files import leading_file
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.readers.registry import GKEYLL, NPY, READABLE, is_folder, reader_for

CACHE_FILE = re.compile(r"(\d+)_(\w+)\.(?:npy|txt)")  # of reconClassifier
ATHENA_FILE = re.compile(r"(.+)\.(\d+)\.athdf")  # out1.00007 is no decimal
FIRST_CHOICE = (".npz", ".gkyl", *arrays.SUFFIXES)  # where a folder has a frame in several formats

NUMBER = re.compile(r"(\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?)")
INTEGER = re.compile(r"(\d+)")
UNNUMBERED = -1

Numbering = tuple[str, int | None]  # a file's series, and its frame number if it has one


class Entry(NamedTuple):
    file: FieldFile
    series: str
    number: int  # in its run
    position: Position  # in its file


@dataclass
class Scan:
    """What a look through a folder has passed over, with the reason if it opened the file."""

    takes_any_npy: bool
    passed_over: dict[Path, UserError | None] = field(default_factory=dict)
    copies: list[Path] = field(default_factory=list)  # of a frame, in another format


def catalog(sources: Sequence[Path], options: Reading) -> list[tuple[str, list[Entry]]]:
    """List the chosen frames of files and folders, in order, with the name of their run."""
    runs: list[tuple[str, list[Entry]]] = []
    together = defaultdict(list)  # numbered together, so that `run/*.npz` reads as `run` does
    for source in dict.fromkeys(map(leading_file, sources)):
        if not source.exists():
            raise UserError(f"{source}: no such file or folder")
        if is_folder(source):
            runs += _folder_runs(source, options).items()
        else:
            together[source.parent].append(source)
    for folder, files in together.items():
        matching = [path for path in files if is_chosen(path.as_posix(), None, options)]
        matching.sort(key=lambda path: natural_key(path.name))
        name = files[0].stem if len(files) == 1 else folder.resolve().name
        runs += _by_series(folder, name, _entries(matching, options, None)).items()
    if sources and not any(entries for _, entries in runs):
        raise nothing_chosen(sources[0], options)
    return [(name, entries) for name, entries in runs if entries]


def is_chosen(name: str, number: int | None, options: Reading) -> bool:
    """Tell whether the pattern takes this path, and the range this frame number if it is known."""
    if options.frames and number is not None and number not in frame_range(options.frames):
        return False
    return fnmatchcase(name, options.pattern) or fnmatchcase(Path(name).name, options.pattern)


def nothing_chosen(source: Path, options: Reading, example: UserError | None = None) -> UserError:
    """Word the error for a source without frames, with why one of its files is none."""
    limits = []
    if options.pattern != "*":
        limits.append(f"matches the pattern {options.pattern!r}")
    if options.frames:
        limits.append(f"is in the range {options.frames}")
    lack = f"frame that {' and '.join(limits)}" if limits else "frames of a magnetic field"
    message = f"{source}: holds no {lack}"
    if example:
        message += f"; for one, {example}"
    elif not limits:
        message += f"; stagewise reads {READABLE}"
    return UserError(message)


def folders(source: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield every folder from `source` down with its files, in order, leaving hidden ones out."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, subfolders, names in os.walk(source, onerror=fail, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        containers = [name for name in subfolders if not is_folder(Path(folder, name))]
        subfolders[:] = _visible([name for name in subfolders if name not in containers])
        yield Path(folder), [Path(folder, name) for name in _visible(names + containers)]


def files_below(source: Path) -> Iterator[Path]:
    """Yield the files of a folder and of its sub-folders. A file has none below it."""
    if source.is_dir():
        for _, files in folders(source):
            yield from files


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=natural_key)


def _folder_runs(source: Path, options: Reading) -> dict[str, list[Entry]]:
    scan = Scan(takes_any_npy=False)
    runs = _scan_folders(source, options, scan)
    # An npy file whose name does not say that it holds a field is one only as a last resort.
    if not any(runs.values()) and any(reader_for(path) is NPY for path in scan.passed_over):
        scan = Scan(takes_any_npy=True)
        runs = _scan_folders(source, options, scan)
    if not any(runs.values()):
        raise nothing_chosen(source, options, next(filter(None, scan.passed_over.values()), None))

    read = {path for entry in chain(*runs.values()) for path in entry.file.paths}
    others = sorted(path for path in scan.passed_over.keys() - read if not is_companion(path))
    for paths, why in ((others, "with no frame"), (scan.copies, "named as another format's")):
        if paths:
            names = listed(path.relative_to(source).as_posix() for path in paths)
            note(f"{source}: passed over {counted(len(paths), 'file')} {why}: {names}")
    return runs


def _scan_folders(source: Path, options: Reading, scan: Scan) -> dict[str, list[Entry]]:
    """List each folder's frames, as a run that is named by its path below the source."""
    runs: dict[str, list[Entry]] = {}
    for folder, files in folders(source):
        name = source.resolve().name if folder == source else folder.relative_to(source).as_posix()
        if name in runs:  # a sub-folder named as the source itself
            name += "/."
        matching = [
            path for path in files if is_chosen(path.relative_to(source).as_posix(), None, options)
        ]
        runs |= _by_series(folder, name, _entries(matching, options, scan))
    return runs


def _by_series(folder: Path, name: str, entries: list[Entry]) -> dict[str, list[Entry]]:
    """Make one run of a folder's frames, or one for each series if their numbers clash."""
    series = defaultdict(list)
    for entry in entries:
        series[entry.series].append(entry)
    if len(series) < 2 or len({entry.number for entry in entries}) == len(entries):
        return {name: entries}
    note(f"{folder}: frame numbers do not tell its files apart; taking as runs {listed(series)}")
    return {f"{name}/{key}": members for key, members in series.items()}


def _entries(paths: Sequence[Path], options: Reading, scan: Scan | None) -> list[Entry]:
    """List one folder's frames. Without a scan, the user named each file as a frame."""
    candidates = _candidates(paths, options, scan)
    by_stem = _number_names([numbered_stem(path) for path in candidates])
    numberings = {path: _numbering(path, by_stem) for path in candidates}
    files = _open_files(numberings, options, scan)

    entries = []
    rows = count()  # stacks in one folder continue one another
    for path, (series, in_name) in numberings.items():
        if path not in files:
            continue
        for position in files[path].positions:
            if position.row is not None:
                number = next(rows)
            elif position.step is not None:
                number = position.step
            else:
                number = UNNUMBERED if in_name is None else in_name
            entries.append(Entry(files[path], series, number, position))

    wanted = frame_range(options.frames or "0-")
    chosen = [entry for entry in _number_the_rest(entries) if entry.number in wanted]
    return sorted(chosen, key=lambda entry: entry.number)


def _open_files(
    numberings: dict[Path, Numbering], options: Reading, scan: Scan | None
) -> dict[Path, FieldFile]:
    """Open a folder's candidates. A scan passes over copies, and the spare files that fail."""
    files: dict[Path, FieldFile] = {}
    opened_as: dict[str, str] = {}  # the first suffix of each bare name
    for path in sorted(numberings, key=lambda path: not _is_first_choice(path)):
        is_copy = opened_as.get(_bare_name(path), path.suffix) != path.suffix
        if scan and is_copy and not _is_first_choice(path):
            scan.copies.append(path)
            continue
        try:
            files[path] = _open(path, options)
        except UserError as error:
            _, number = numberings[path]
            is_spare = not _is_first_choice(path) and any(map(_is_first_choice, files))
            if scan and (is_spare or isinstance(error, NoFieldError)):
                scan.passed_over[path] = error
            elif is_chosen(path.name, number, options):
                raise
        else:
            opened_as.setdefault(_bare_name(path), path.suffix)
    return files


def _candidates(paths: Sequence[Path], options: Reading, scan: Scan | None) -> list[Path]:
    """Choose the files to open. Of a frame's npy files, the leading one stands for all."""
    chosen = []
    for path in paths:
        is_npy = path.suffix.lower() in NPY.suffixes
        if is_npy and (together := siblings(path, options)):
            chosen.append(next(iter(together.values())))
        elif not scan or (scan.takes_any_npy if is_npy else may_hold_frames(path)):
            chosen.append(path)
        else:
            scan.passed_over[path] = None
    return list(dict.fromkeys(chosen))


def numbered_stem(path: Path) -> str:
    """Cut off a suffix, unless it is a number, as in `flds.tot.007`."""
    return path.name if path.suffix[1:2].isdigit() else path.stem


def _bare_name(path: Path) -> str:
    """Cut off all suffixes, as PLUTO's `data.0001.vtk` is `data.0001.flt.h5` again."""
    return re.sub(r"(\.[A-Za-z]+\d?)+$", "", path.name)


def _numbering(path: Path, by_stem: dict[str, Numbering]) -> Numbering:
    """Number a file as its code does, if that is known, or else as its stem suggests."""
    if athena := ATHENA_FILE.fullmatch(path.name):
        return f"{athena[1]}.#", int(athena[2])
    if gkeyll := FIELD_FILE.fullmatch(path.name):
        return f"{gkeyll[1] or ''}field_#", int(gkeyll[2])
    return by_stem[numbered_stem(path)]


def _number_the_rest(entries: list[Entry]) -> list[Entry]:
    """Number the files that have no number after the others; by themselves, each is frame 0."""
    last = max((entry.number for entry in entries), default=UNNUMBERED)
    numbers = count(last + 1) if last >= 0 else repeat(0)
    return [
        entry._replace(number=next(numbers)) if entry.number < 0 else entry for entry in entries
    ]


def may_hold_frames(path: Path) -> bool:
    """Tell by a file's name and first bytes whether it is worth opening."""
    reader = reader_for(path)
    return bool(FIELD_FILE.fullmatch(path.name)) if reader is GKEYLL else reader is not None


def is_companion(path: Path) -> bool:
    """Tell whether a file is read along with the frames."""
    if cached := CACHE_FILE.fullmatch(path.name):
        return path.with_name(f"{cached[1]}_psi.npy").exists()
    return path.suffix == ".json"


def _is_first_choice(path: Path) -> bool:
    return path.suffix.lower() in FIRST_CHOICE or bool(CACHE_FILE.fullmatch(path.name))


def _open(path: Path, options: Reading) -> FieldFile:
    if not (reader := reader_for(path)):
        raise NoFieldError(f"{path}: is not a kind of file that holds frames; use {READABLE}")
    return field_file(path, reader, options)


def _number_names(stems: Sequence[str]) -> dict[str, Numbering]:
    """Find each name's series and frame number: `turb_12_256x256` is (`turb_#_256x256`, 12)."""
    forms = defaultdict(list)
    for stem in dict.fromkeys(stems):
        forms[tuple(NUMBER.split(stem)[::2])].append(stem)
    numberings: dict[str, Numbering] = {}
    for names in forms.values():
        # run1.1 and run1.10 cannot be decimals.
        distinct = {tuple(map(float, NUMBER.findall(name))) for name in names}
        pattern = NUMBER if len(distinct) == len(names) else INTEGER
        numberings |= _number_form([pattern.split(name) for name in names])
    return numberings


def _number_form(names: list[list[str]]) -> dict[str, Numbering]:
    """Number names of one form, which come in parts with the numbers at the odd places.

    The frame number is the first that differs in every name, or else the last that varies at all.
    Where it has decimals, as times do, the frames are numbered in their order.
    """
    places = range(1, min(map(len, names)), 2)
    if not places:
        name = names[0][0]
        return {name: (name, None)}
    distinct = {place: len({parts[place] for parts in names}) for place in places}
    varying = [place for place in places if distinct[place] > 1]
    unique = [place for place in varying if distinct[place] == len(names)]
    place = unique[0] if unique else (varying or places)[-1]
    values = sorted({float(parts[place]) for parts in names})
    are_whole = all(parts[place].isdigit() for parts in names)

    numberings: dict[str, Numbering] = {}
    for parts in names:
        series = "".join([*parts[:place], "#", *parts[place + 1 :]])
        number = int(parts[place]) if are_whole else values.index(float(parts[place]))
        numberings["".join(parts)] = series, number
    return numberings
