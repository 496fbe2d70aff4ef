"""Files of plain named arrays: NumPy's, MATLAB's up to version 7, and classic netCDF."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, netcdf_file, whosmat
from scipy.io.matlab import MatReadError

from stagewise.core.console import UserError, explaining, note
from stagewise.core.memory import require_memory
from stagewise.io.arrays import StoredArray, open_npy, open_npz
from stagewise.tasks.xpoint.readers.contents import (
    AXIS_ROLES,
    FLUX_ROLES,
    MAGNETIC,
    MAGNETIC_ROLES,
    PACKING,
    Axis,
    Contents,
    Index,
    LazyArray,
    in_memory,
    roles_of,
    size_name,
    unpacked,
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
        if is_cache := "coords" in arrays:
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


DAMAGE = ValueError, TypeError, LookupError, OSError, EOFError
BYTES = {"double": 8, "single": 4}  # of MATLAB's numbers
DEFAULT_FILL = 9.969209968386869e36  # of netCDF's floats, where they state none


@contextmanager
def read_mat(path: Path, _options: Reading) -> Iterator[Contents]:
    """Read an array of floats on request, and anything else, such as a struct, at once."""
    errors = *DAMAGE, MatReadError, NotImplementedError, zlib.error
    explained = partial(explaining, path, "cannot be read as a MATLAB file", *errors)

    def load(*names: str) -> dict[str, Any]:
        with explained():
            return loadmat(stream, simplify_cells=True, variable_names=names)

    def lazy(name: str, shape: tuple[int, ...], kind: str) -> LazyArray:
        @cache
        def whole() -> NDArray[Any]:
            require_memory(path, f"{name}, of {size_name(shape)},", BYTES[kind] * math.prod(shape))
            return np.asarray(load(name)[name])

        return LazyArray(tuple(size for size in shape if size != 1), lambda index: whole()[index])

    with path.open("rb") as stream:
        with explained():
            listing = whosmat(stream)
        arrays: dict[str, LazyArray] = {}
        for name, shape, kind in listing:
            if kind in BYTES and math.prod(shape):
                arrays[name] = lazy(name, shape, kind)
            else:
                arrays.update(_members(load(name)))
        yield Contents("MATLAB", {None: lambda: arrays})


def _members(struct: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, LazyArray]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _members(value, f"{above}{name}/")
        elif isinstance(value, np.ndarray | np.generic | int | float):
            yield above + name, in_memory(np.asarray(value))


@contextmanager
def read_classic_netcdf(path: Path, _options: Reading) -> Iterator[Contents]:
    """Open a file of netCDF 3, whose variables are mapped and not read."""

    def read(name: str, index: Index) -> NDArray[Any]:
        variable = file.variables[name]
        attributes = {key: getattr(variable, key) for key in PACKING if hasattr(variable, key)}
        default = {"_FillValue": DEFAULT_FILL} if variable.data.dtype.kind == "f" else {}
        return unpacked(np.array(variable.data[index]), default | attributes)

    def axes(name: str) -> list[Axis]:
        return [
            Axis(dimension, read(dimension, ()) if dimension in file.variables else None)
            for dimension in file.variables[name].dimensions
        ]

    def lazy(name: str) -> LazyArray:
        data = file.variables[name].data
        numeric = data.dtype.kind in "fiu"
        return LazyArray(data.shape, partial(read, name), partial(axes, name), numeric)

    with explaining(path, "is truncated or damaged", *DAMAGE):
        file = netcdf_file(path)
    with file:
        arrays = {name: lazy(name) for name in file.variables}
        yield Contents("netCDF", {None: lambda: arrays}, may_misname_axes=True)
