"""Small tables of points, read as people, numpy and spreadsheets save them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np

from stagewise.core.console import UserError, counted, listed, note
from stagewise.io.arrays import open_npy
from stagewise.io.delimited import read_delimited
from stagewise.io.tables import unescaped
from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.store import FrameStore, Key


@dataclass(frozen=True)
class Row:
    """The cells of one line, stripped, under their column's name in lower case."""

    where: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str) -> float:
        """Read a number with a decimal point or comma, and no thousands separators."""
        text = self.text(column)
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{self.where}: {column} is {text!r}, which is not a number")
        return value


def read_table(path: Path) -> Iterator[Row]:
    """Read the rows below the first line that names the columns of a position."""
    table = read_delimited(path, lambda cells: (_has_position(cells),), like_numpy=True)
    if not _has_position(table.header):
        raise UserError(f"{path}: found no header line with the columns i and j, or x and y")
    names = list(map(_column_name, table.header))
    for name in (name for name in names if name and names.count(name) > 1):
        raise UserError(f"{path}, line {table.line}: there are two columns named {name}")
    for line, cells, _ in table.rows:
        if "".join(cells).strip() and list(map(_column_name, cells)) != names:
            texts = (unescaped(cell.strip()) for cell in cells)
            yield Row(f"{path}, line {line}", dict(zip(names, texts, strict=False)))


def _has_position(header: list[str]) -> bool:
    names = set(map(_column_name, header))
    return names >= {"i", "j"} or names >= {"x", "y"}


def _column_name(cell: str) -> str:
    """Reduce a header such as `# X (m)` to `x`."""
    return re.sub(r"\s*[(\[].*[)\]]$", "", cell.strip().lstrip("# ")).lower()


CACHED_POINTS = re.compile(r"(\d+)_xpts\.npy")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")

UserPoints = dict[Key, dict[str, Array]]  # indices (n, 2) by kind


@dataclass(frozen=True)
class _Found:
    key: Key
    kind: str
    indices: Array
    folder: PurePosixPath  # that the frame was said to be in


def _point_files(source: Path) -> list[Path]:
    if not source.exists():
        raise UserError(f"{source}: no such file or folder (label.points)")
    if source.is_file():
        return [source]
    files = sorted(path for path in source.rglob("[!.]*") if path.is_file())
    cached = [path for path in files if CACHED_POINTS.fullmatch(path.name)]
    # A cache folder may hold the same points once more as CSV.
    if chosen := cached or [path for path in files if path.suffix.lower() in TABLE_SUFFIXES]:
        return chosen
    suffixes = ", ".join(TABLE_SUFFIXES)
    raise UserError(f"{source}: holds no table of points ({suffixes}) or N_xpts.npy")


def read_user_points(source: Path, store: FrameStore) -> UserPoints:
    """Read the points of each frame that `source` names."""
    grouped: dict[Key, dict[str, list[Array]]] = defaultdict(lambda: {"X": [], "O": []})
    everything: list[_Found] = []
    for path in _point_files(source):
        cached = CACHED_POINTS.fullmatch(path.name)
        everything += _cached(path, int(cached[1]), store) if cached else _tabled(path, store)
    for found in _without_other_runs(everything, source):
        grouped[found.key][found.kind] += list(found.indices)
    if not grouped:
        example = next(iter(next(iter(store.runs.values())).files.values()))
        raise UserError(f"{source}: has no points for the converted frames, such as {example}")
    return {
        key: {kind: np.unique(np.reshape(found, (-1, 2)), axis=0) for kind, found in kinds.items()}
        for key, kinds in grouped.items()
    }


def _without_other_runs(everything: list[_Found], source: Path) -> list[_Found]:
    """Drop the points of other runs, whose frames have the same names in another folder."""
    folders = defaultdict(set)
    for found in everything:
        if found.folder.name:
            folders[found.key[0]].add(found.folder)
    others = set()
    for run, named in folders.items():
        if len(named) > 1:
            own = {folder for folder in named if folder.name == PurePosixPath(run).name}
            if not own:
                raise UserError(
                    f"{source}: the points of {listed(sorted(map(str, named)))} all fit the frames "
                    f"of {run}; keep those of one"
                )
            others |= {(run, folder) for folder in named - own}
    if others:
        note(f"{source}: left out the points of {listed(sorted({str(f) for _, f in others}))}")
    return [found for found in everything if (found.key[0], found.folder) not in others]


def _cached(path: Path, number: int, store: FrameStore) -> Iterator[_Found]:
    beside = _frames_named(store, path.with_name(f"{number}_psi.npy").as_posix(), "", number)
    keys = beside or _frames_named(store, "", path.parent.name, number)
    keys = keys or (_frames_named(store, "", "", number) if len(store.runs) == 1 else [])
    for key in keys[:1]:
        _require_one(keys, str(path))
        with open_npy(path) as stored:
            corners = stored[()]
        if corners.size and (corners.shape[1:] != (2,) or corners.dtype.kind not in "iuf"):
            raise UserError(f"{path}: expected n×2 indices, and found {corners.shape}")
        # The cache gives a cell's lower corner; the best guess is its middle.
        indices = corners.reshape(-1, 2) + 0.5
        indices = _inside(indices, store.runs[key[0]].grid, str(path))
        yield _Found(key, "X", indices, PurePosixPath(path.parent))


def _tabled(path: Path, store: FrameStore) -> Iterator[_Found]:
    frames_named = cache(partial(_frames_named, store))
    strays = []
    for row in read_table(path):
        number = row.number("frame") if row.text("frame") else None
        file = row.text("file").replace("\\", "/")
        keys = frames_named(file, row.text("run"), number)
        if keys:
            _require_one(keys, row.where)
            indices = _position(row, store.runs[keys[0][0]].grid)
            yield _Found(keys[0], _kind(row), indices, PurePosixPath(file).parent)
        else:
            strays.append(row.where)
    if strays:
        note(f"{strays[0]}: names no converted frame; left out {counted(len(strays), 'such row')}")


def _frames_named(store: FrameStore, file: str, run: str, number: float | None) -> list[Key]:
    """Find the frames that fit all that is given. Of the paths that fit, the closest win."""
    fits = {
        (name, frame): _shared_ending(file, stored) if file else 1
        for name, stored_run in store.runs.items()
        for frame, stored in stored_run.files.items()
        if run in ("", name) and number in (None, frame)
    }
    best = max(fits.values(), default=0)
    return [key for key, fit in fits.items() if fit == best > 0]


def _shared_ending(given: str, stored: str) -> int:
    """Count the parts that two paths share, if one ends with the other. A suffix is optional."""
    ours = PurePosixPath(stored.lower())
    theirs = PurePosixPath(given.lower())
    ours = ours if theirs.name == ours.name else ours.with_suffix("")
    length = min(len(ours.parts), len(theirs.parts))
    return length if ours.parts[-length:] == theirs.parts[-length:] else 0


def _require_one(keys: list[Key], where: str) -> None:
    if len(keys) > 1:
        frames = listed(f"frame {number} of {run}" for run, number in keys)
        raise UserError(f"{where}: could be {frames}; tell them apart by file, run and frame")


def _kind(row: Row) -> str:
    text = row.text("kind") or row.text("type") or "X"
    if not re.fullmatch(r"[xo]([-_ ]?(points?|pts?))?", text.lower()):
        raise UserError(f"{row.where}: kind is {text!r}, which is neither X nor O")
    return text[0].upper()


def _position(row: Row, grid: Grid) -> Array:
    """Read the point as indices (1, 2). A row without one says that its frame was looked at."""
    pairs = [pair for pair in ("ij", "xy") if any(map(row.text, pair))]
    given = {pair: np.array([[row.number(column) for column in pair]]) for pair in pairs}
    if not given:
        return np.empty((0, 2))
    if "xy" in given:
        given["xy"] = grid.indices(given["xy"])
    if len(given) == 2 and np.abs(grid.offsets(given["ij"], given["xy"])).max() > 1.5:
        raise UserError(f"{row.where}: i, j and x, y are different places here; keep one pair")
    return _inside(next(iter(given.values())), grid, row.where)


def _inside(indices: Array, grid: Grid, where: str) -> Array:
    outside = ~((indices >= -1) & (indices <= grid.shape)).all(axis=1)
    if outside.any():
        i, j = indices[outside][0]
        raise UserError(f"{where}: the point at index [{i:g}, {j:g}] is outside the grid ({grid})")
    return np.where(grid.periodic, grid.wrap(indices), indices.clip(0, np.subtract(grid.shape, 1)))
