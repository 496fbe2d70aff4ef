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

Affixes = tuple[str, str]  # what stands before and after a word of a file's name


@contextmanager
def read_npz(path: Path, _options: Reading) -> Iterator[Contents]:
    with open_npz(path) as arrays:
        stored = {name: _lazy(array) for name, array in arrays.items()}
        yield Contents("npz", {None: lambda: stored})


@contextmanager
def read_npy(path: Path, options: Reading) -> Iterator[Contents]:
    """Open a file with its siblings. One whose name does not say what it holds is ψ, or B."""
    files = _frame_files(path, options)
    with ExitStack() as stack:
        arrays = {word: _lazy(stack.enter_context(open_npy(file))) for word, file in files.items()}
        kind = "npy"
        if not siblings(path, options):
            shape = arrays["psi"].shape
            is_vector = len(shape) == 3 and (shape[0] in (2, 3) or shape[-1] in (2, 3))
            if is_vector:
                arrays["B"] = arrays.pop("psi")
            kind = f"npy, taken for {'B' if is_vector else 'ψ'}"
        is_cache = "coords" in arrays
        if is_cache:
            arrays |= _cached_axes(files["coords"], arrays.pop("coords"))
        yield Contents(
            kind,
            {None: lambda: arrays},
            parts=list(files.values()),
            scaled_current=True,  # reconClassifier's N_Jz.npy is divided by μ0
            is_indexed_xy=is_cache,
        )


def _frame_files(path: Path, options: Reading) -> dict[str, Path]:
    """List those of a frame's files that have a part in it, and its folder's coordinates."""
    files = {}
    given_axes = [name for role, name in options.names.items() if role in AXIS_ROLES]
    for word, file in _by_affixes(path.parent, options).get(("", ""), {}).items():
        if word in given_axes or roles_of(word).keys() & AXIS_ROLES:
            files[word] = file
    wanted = {"coords", *map(str.lower, [*options.sample, *options.names.values()])}
    for word, file in (siblings(path, options) or {"psi": path}).items():
        if word.lower() in wanted or roles_of(word) or _rank(word, options) < NO_FIELD:
            files[word] = file
    return files


def siblings(path: Path, options: Reading) -> dict[str, Path]:
    """List the files of this file's frame by their arrays' names, with the leading one first.

    `7_psi.npy` goes with `7_Bx.npy`, and `bx_07.npy` with `by_07.npy`. Without a field, none do.
    """
    folder = _by_affixes(path.parent, options)
    for affixes, _ in _words(path.stem, tuple(options.names.values())):
        files = folder.get(affixes, {})
        words = sorted(files, key=lambda word: _rank(word, options))
        if words and _rank(words[0], options) < NO_FIELD:
            return {word: files[word] for word in words}
    return {}


def _rank(word: str, options: Reading) -> int:
    """Rank an array's name by how well its file stands for a frame, with 0 for the best."""
    given = [role for role, name in options.names.items() if name == word]
    ranks = [LEADING.index(role) for role in (*given, *roles_of(word)) if role in LEADING]
    if ranks:
        return min(ranks)
    return len(LEADING) if re.fullmatch(MAGNETIC, word.lower()) else NO_FIELD


def _words(stem: str, given: tuple[str, ...]) -> Iterator[tuple[Affixes, str]]:
    """Yield each word of a file's name, after what stands around it."""
    for word in re.finditer("|".join([*map(re.escape, given), "[A-Za-z]+"]), stem):
        yield (stem[: word.start()], stem[word.end() :]), word[0]


def _by_affixes(folder: Path, options: Reading) -> dict[Affixes, dict[str, Path]]:
    """Group a folder's npy files that are named alike but for one word."""
    state = folder.stat()
    return _listing(folder, tuple(options.names.values()), (state.st_ino, state.st_mtime_ns))


@lru_cache(4)
def _listing(
    folder: Path, given: tuple[str, ...], _state: object
) -> dict[Affixes, dict[str, Path]]:
    """Index a folder's npy files once for all its frames, and again if it changes."""
    files: dict[Affixes, dict[str, Path]] = defaultdict(dict)
    for path in sorted(folder.glob("*.[nN][pP][yY]")):
        for affixes, word in _words(path.stem, given):
            files[affixes][word] = path
    return files


def _cached_axes(path: Path, coords: LazyArray) -> dict[str, LazyArray]:
    """Split reconClassifier's N_coords.npy."""
    if not coords.numeric:
        note(f"{path.parent}: its coordinates are pickled and not read; x and y count cells")
        return {}
    if len(coords.shape) < 2 or coords.shape[0] < 2:
        raise UserError(f"{path}: expected a row per axis")
    return {name: in_memory(coords.read((row,))) for row, name in enumerate("xy")}


def _lazy(array: StoredArray) -> LazyArray:
    def read(index: Index) -> NDArray[Any]:
        if index and type(index[0]) is int:  # one row of a stack is read by itself
            return array[index[0]][index[1:]]
        return array[()][index]

    return LazyArray(array.shape, read, numeric=array.dtype.kind in "fiu")
