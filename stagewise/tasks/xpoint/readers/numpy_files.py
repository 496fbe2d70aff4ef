"""NumPy's files: an npz archive, or npy files whose names differ only in the array's name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from stagewise.core.console import UserError, note
from stagewise.io.arrays import StoredArray, open_npy, open_npz
from stagewise.tasks.xpoint.readers.contents import (
    AXIS_ROLES,
    FLUX_ROLES,
    MAGNETIC,
    MAGNETIC_ROLES,
    Contents,
    Index,
    LazyArray,
    in_memory,
    roles_of,
)
from stagewise.tasks.xpoint.readers.options import Reading

LEADING = (*FLUX_ROLES, *MAGNETIC_ROLES)
NO_FIELD = len(LEADING) + 1  # the rank of any other name

Blank = tuple[str, str]  # what stands before and after a word of a file's name


@contextmanager
def read_npz(path: Path, _options: Reading) -> Iterator[Contents]:
    with open_npz(path) as arrays:
        stored = {name: _stored(array) for name, array in arrays.items()}
        yield Contents("npz", {None: lambda: stored})


@contextmanager
def read_npy(path: Path, options: Reading) -> Iterator[Contents]:
    """Open a file with its siblings. One whose name does not say what it holds is ψ, or B."""
    named, files = siblings(path, options), files_read(path, options)
    with ExitStack() as stack:
        arrays = {word: _stored(stack.enter_context(open_npy(it))) for word, it in files.items()}
        if not named and len(shape := arrays["psi"].shape) == 3 and {2, 3} & {*shape[::2]}:
            arrays["B"] = arrays.pop("psi")
        if is_cache := "coords" in arrays:
            arrays |= _cached_axes(files["coords"], arrays.pop("coords"))
        kind = "npy" if named else f"npy, taken for {'ψ' if 'psi' in arrays else 'B'}"
        # reconClassifier's N_Jz.npy is divided by μ0.
        parts = [*files.values()]
        yield Contents(
            kind, {None: lambda: arrays}, parts, scaled_current=True, is_indexed_xy=is_cache
        )


def files_read(path: Path, options: Reading) -> dict[str, Path]:
    """List those of a frame's files that have a part in it, and its folder's coordinates."""
    unnumbered = _by_blank(path.parent, options).get(("", ""), {})
    given = [name for role, name in options.names.items() if role in AXIS_ROLES]
    axes = {w: it for w, it in unnumbered.items() if w in given or roles_of(w).keys() & AXIS_ROLES}
    wanted = {"coords", *map(str.lower, [*options.sample, *options.names.values()])}
    return axes | {
        word: file
        for word, file in (siblings(path, options) or {"psi": path}).items()
        if word.lower() in wanted or roles_of(word) or _rank(word, options) < NO_FIELD
    }


def siblings(path: Path, options: Reading) -> dict[str, Path]:
    """List the files of this file's frame by their arrays' names, with the leading one first.

    `7_psi.npy` goes with `7_Bx.npy`, and `bx_07.npy` with `by_07.npy`. Without a field, none do.
    """
    folder = _by_blank(path.parent, options)
    for blank, _ in _words(path.stem, tuple(options.names.values())):
        files = sorted(folder.get(blank, {}).items(), key=lambda it: _rank(it[0], options))
        if files and _rank(files[0][0], options) < NO_FIELD:
            return dict(files)
    return {}


def _rank(word: str, options: Reading) -> int:
    roles = [*(role for role, name in options.names.items() if name == word), *roles_of(word)]
    unsplit = len(LEADING) if re.fullmatch(MAGNETIC, word.lower()) else NO_FIELD
    return min((LEADING.index(role) for role in roles if role in LEADING), default=unsplit)


def _words(stem: str, given: tuple[str, ...]) -> Iterator[tuple[Blank, str]]:
    for word in re.finditer("|".join([*map(re.escape, given), "[A-Za-z]+"]), stem):
        yield (stem[: word.start()], stem[word.end() :]), word[0]


def _by_blank(folder: Path, options: Reading) -> dict[Blank, dict[str, Path]]:
    state = folder.stat()
    return _listing(folder, tuple(options.names.values()), (state.st_ino, state.st_mtime_ns))


@lru_cache(4)
def _listing(folder: Path, given: tuple[str, ...], _state: object) -> dict[Blank, dict[str, Path]]:
    """Index a folder's npy files once for all its frames, and again if it changes."""
    files: dict[Blank, dict[str, Path]] = defaultdict(dict)
    for path in sorted(folder.glob("*.[nN][pP][yY]")):
        for blank, word in _words(path.stem, given):
            files[blank][word] = path
    return files


def _cached_axes(path: Path, coords: LazyArray) -> dict[str, LazyArray]:
    """Split reconClassifier's N_coords.npy."""
    if not coords.numeric:
        note(f"{path.parent}: its coordinates are pickled and not read; x and y count cells")
        return {}
    if len(coords.shape) < 2 or coords.shape[0] < 2:
        raise UserError(f"{path}: expected a row per axis")
    return {name: in_memory(coords.read((row,))) for row, name in enumerate("xy")}


def _stored(array: StoredArray) -> LazyArray:
    def read(index: Index) -> NDArray[Any]:
        return array[index[0]][index[1:]] if index and type(index[0]) is int else array[()][index]

    return LazyArray(array.shape, read, numeric=array.dtype.kind in "fiu")
