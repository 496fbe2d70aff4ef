"""Which files of a folder are frames, and which frames make up a run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from stagewise.core.console import UserError, counted, listed, note
from stagewise.io import arrays as hdf5
from stagewise.io.paths import natural_key
from stagewise.tasks.xpoint.field.ranges import frame_range
from stagewise.tasks.xpoint.ingest.snapshots import FieldFile, Position, field_file
from stagewise.tasks.xpoint.readers.contents import NoFieldError
from stagewise.tasks.xpoint.readers.gkeyll import FIELD_FILE
from stagewise.tasks.xpoint.readers.hdf5_files import leading_file
from stagewise.tasks.xpoint.readers.numpy_files import siblings
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.readers.registry import GKEYLL, NPY, READABLE, is_folder, reader_for

CACHE_FILE = re.compile(r"(\d+)_(\w+)\.(?:npy|txt)")  # of reconClassifier
ATHENA_FILE = re.compile(r"(.+)\.(\d+)\.athdf")  # out1.00007 is no decimal
FIRST_CHOICE = (".npz", ".gkyl", *hdf5.SUFFIXES)  # where a folder has a frame in several formats


@dataclass(frozen=True)
class Entry:
    """Frame `number` of a run, which is at `position` in its file."""

    file: FieldFile
    series: str
    number: int
    position: Position

    @property
    def path(self) -> Path:
        return self.file.path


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
    return [run for run in runs if run[1]]


def is_chosen(name: str, number: int | None, options: Reading) -> bool:
    """Tell whether the pattern takes this path, and the range this frame number if it is known."""
    in_range = not options.frames or number is None or number in frame_range(options.frames)
    return in_range and any(fnmatchcase(n, options.pattern) for n in (name, Path(name).name))


def nothing_chosen(source: Path, options: Reading, example: UserError | None = None) -> UserError:
    limits = [f"matches the pattern {options.pattern!r}"] if options.pattern != "*" else []
    limits += [f"is in the range {options.frames}"] if options.frames else []
    lack = f"frame that {' and '.join(limits)}" if limits else "frames of a magnetic field"
    cause = (
        f"; for one, {example}" if example else "" if limits else f"; stagewise reads {READABLE}"
    )
    return UserError(f"{source}: holds no {lack}{cause}")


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
        containers = [it for it in subfolders if not is_folder(Path(folder, it))]
        subfolders[:] = _visible([it for it in subfolders if it not in containers])
        yield Path(folder), [Path(folder, name) for name in _visible(names + containers)]


def _visible(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=natural_key)


def _folder_runs(source: Path, options: Reading) -> dict[str, list[Entry]]:
    """An npy file whose name does not say that it holds a field is one only as a last resort."""
    for scan in (Scan(takes_any_npy=False), Scan(takes_any_npy=True)):
        runs: dict[str, list[Entry]] = {}
        for folder, files in folders(source):
            files = [p for p in files if is_chosen(p.relative_to(source).as_posix(), None, options)]
            name = folder.relative_to(source).as_posix()
            name = source.resolve().name if folder == source else name
            name += "/." if name in runs else ""  # a sub-folder named as the source itself
            runs |= _by_series(folder, name, _entries(files, options, scan))
        if any(runs.values()) or not any(reader_for(it) is NPY for it in scan.passed_over):
            break
    parts = {part for run in runs.values() for entry in run for part in entry.file.parts}
    others = sorted(it for it in scan.passed_over if it not in parts and not is_companion(it))
    if not any(runs.values()):
        raise nothing_chosen(source, options, next(filter(None, scan.passed_over.values()), None))
    for paths, why in ((others, "with no frame"), (scan.copies, "named as another format's")):
        if names := listed(path.relative_to(source).as_posix() for path in paths):
            note(f"{source}: passed over {counted(len(paths), 'file')} {why}: {names}")
    return runs


def _by_series(folder: Path, name: str, entries: list[Entry]) -> dict[str, list[Entry]]:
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
    numbered = number_names([numbered_stem(path) for path in candidates])
    files, firsts = dict[Path, FieldFile](), dict[str, Path]()
    for path in sorted(candidates, key=lambda it: not _is_first_choice(it)):
        try:
            twin = firsts.get(_bare_name(path), path)
            if scan and twin.suffix != path.suffix and not _is_first_choice(path):
                scan.copies.append(path)
                continue
            files[path] = _open(path, options)
            firsts.setdefault(_bare_name(path), path)
        except UserError as error:
            is_spare = not _is_first_choice(path) and any(map(_is_first_choice, files))
            if scan and (is_spare or isinstance(error, NoFieldError)):
                scan.passed_over[path] = error
            elif is_chosen(path.name, _place(path, numbered)[1], options):
                raise
    entries, stacked = [], count()
    for path in filter(files.__contains__, candidates):
        series, number = _place(path, numbered)
        for at in files[path].positions:  # stacks in one folder continue one another
            own = next(stacked) if at.row is not None else number if at.step is None else at.step
            entries.append(Entry(files[path], series, -1 if own is None else own, at))
    entries = _number_the_rest(entries)
    wanted = frame_range(options.frames or "0-")
    return sorted((entry for entry in entries if entry.number in wanted), key=lambda e: e.number)


def _candidates(paths: Sequence[Path], options: Reading, scan: Scan | None) -> list[Path]:
    """Choose the files to open. Of a frame's npy files, the leading one stands for all."""
    chosen: dict[Path, None] = {}
    for path in paths:
        is_npy = path.suffix.lower() in NPY.suffixes
        leading = [*siblings(path, options).values()] if is_npy else []
        if leading or not scan or (scan.takes_any_npy if is_npy else may_hold_frames(path)):
            chosen[leading[0] if leading else path] = None
        else:
            scan.passed_over[path] = None
    return list(chosen)


def numbered_stem(path: Path) -> str:
    """Cut off a suffix, unless it is a number, as in `flds.tot.007`."""
    return path.name if path.suffix[1:2].isdigit() else path.stem


def _bare_name(path: Path) -> str:
    """Cut off all suffixes, as PLUTO's `data.0001.vtk` is `data.0001.flt.h5` again."""
    return re.sub(r"(\.[A-Za-z]+\d?)+$", "", path.name)


def _place(path: Path, numbered: dict[str, tuple[str, int | None]]) -> tuple[str, int | None]:
    if athena := ATHENA_FILE.fullmatch(path.name):
        return f"{athena[1]}.#", int(athena[2])
    gkeyll = FIELD_FILE.fullmatch(path.name)
    return (
        (f"{gkeyll[1] or ''}field_#", int(gkeyll[2])) if gkeyll else numbered[numbered_stem(path)]
    )


def _number_the_rest(entries: list[Entry]) -> list[Entry]:
    """Number the files that have no number after the others; by themselves, each is frame 0."""
    last = max((entry.number for entry in entries), default=-1)
    numbers = count(last + 1, step=last >= 0)
    return [replace(e, number=next(numbers)) if e.number < 0 else e for e in entries]


def may_hold_frames(path: Path) -> bool:
    reader = reader_for(path)
    return bool(FIELD_FILE.fullmatch(path.name)) if reader is GKEYLL else reader is not None


def is_companion(path: Path) -> bool:
    """Tell whether a file is read along with the frames."""
    cached = CACHE_FILE.fullmatch(path.name)
    return path.with_name(f"{cached[1]}_psi.npy").exists() if cached else path.suffix == ".json"


def _is_first_choice(path: Path) -> bool:
    return path.suffix.lower() in FIRST_CHOICE or bool(CACHE_FILE.fullmatch(path.name))


def _open(path: Path, options: Reading) -> FieldFile:
    if not (reader := reader_for(path)):
        raise NoFieldError(f"{path}: is not a kind of file that holds frames; use {READABLE}")
    return field_file(path, reader, options)


NUMBER = re.compile(r"(\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?)")
INTEGER = re.compile(r"(\d+)")

Numbered = dict[str, tuple[str, int | None]]


def number_names(stems: Sequence[str]) -> Numbered:
    """Find each name's series and frame number: `turb_12_256x256` is (`turb_#_256x256`, 12)."""
    forms = defaultdict(list)
    for stem in dict.fromkeys(stems):
        forms[tuple(NUMBER.split(stem)[::2])].append(stem)
    numbered: Numbered = {}
    for names in forms.values():
        # run1.1 and run1.10 cannot be decimals.
        are_decimals = len({tuple(map(float, NUMBER.findall(it))) for it in names}) == len(names)
        numbered |= _number_form([(NUMBER if are_decimals else INTEGER).split(n) for n in names])
    return numbered


def _number_form(names: list[list[str]]) -> Numbered:
    """Number names of one form, which come in parts with the numbers at the odd places.

    The frame number is the first that differs in every name, or else the last that varies at all.
    Where it has decimals, as times do, the frames are numbered in their order.
    """
    places = range(1, min(map(len, names)), 2)
    if not places:
        return {names[0][0]: (names[0][0], None)}
    kinds = {place: len({parts[place] for parts in names}) for place in places}
    varying = [place for place in places if kinds[place] > 1]
    unique = [place for place in varying if kinds[place] == len(names)]
    place = unique[0] if unique else (varying or places)[-1]
    values = sorted({float(parts[place]) for parts in names})
    whole = all(parts[place].isdigit() for parts in names)
    return {
        "".join(parts): (
            "".join([*parts[:place], "#", *parts[place + 1 :]]),
            int(parts[place]) if whole else values.index(float(parts[place])),
        )
        for parts in names
    }
