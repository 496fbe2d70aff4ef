"""Legacy VTK files on a regular grid, as text or binary.

VTK's own package takes over 500 MB, and meshio reads neither PLUTO's files nor a file's time.
"""

import math
import mmap
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining
from stagewise.tasks.xpoint.readers.contents import (
    Axis,
    Contents,
    LazyArray,
    NoFieldError,
    components,
    in_memory,
)
from stagewise.tasks.xpoint.readers.options import Reading

MAGIC = b"# vtk DataFile"
GRIDS = "STRUCTURED_POINTS", "RECTILINEAR_GRID", "STRUCTURED_GRID"
TYPES = {
    "float": "f4",
    "double": "f8",
    "char": "i1",
    "signed_char": "i1",
    "unsigned_char": "u1",
    "short": "i2",
    "unsigned_short": "u2",
    "int": "i4",
    "unsigned_int": "u4",
    "long": "i8",
    "unsigned_long": "u8",
    "vtkidtype": "i4",
    "vtktypeint64": "i8",
    "vtktypeuint64": "u8",
}
# The numbers per sample, in the sections that do not state them.
WIDTHS = {"VECTORS": 3, "NORMALS": 3, "TENSORS": 9, "TENSORS6": 6}
WIDTHS |= {"GLOBAL_IDS": 1, "PEDIGREE_IDS": 1, "EDGE_FLAGS": 1}
TEXTS = "string", "utf8_string", "variant"
LINE = re.compile(rb"\s*(\S[^\n]*)\n?")
WORD = re.compile(rb"\S+")
BLANK_LINE = re.compile(rb"\n\r?\n|\Z")
TITLED_TIME = re.compile(rb"time *= *([-+]?\d[\d.]*(?:e[-+]?\d+)?)", re.IGNORECASE)  # as Athena's

Values = Callable[[], NDArray[Any]]


@contextmanager
def read_vtk(path: Path, _options: Reading) -> Iterator[Contents]:
    with path.open("rb") as stream:
        first, title, encoding = (stream.readline(1024) for _ in range(3))
        if not first.startswith(MAGIC) or encoding.strip().upper() not in (b"ASCII", b"BINARY"):
            raise UserError(f"{path}: is damaged, or not a legacy VTK file")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            parser = _Parser(path, data, stream.tell(), encoding.strip().upper() == b"BINARY")
            with _explained(path):
                if time := TITLED_TIME.search(title):
                    parser.arrays["@time"] = in_memory(np.array(float(time[1])))
                while words := parser.line():
                    parser.section(words[0].upper(), words[1:])
            yield Contents("VTK", {None: lambda: parser.arrays})


def _explained(path: Path) -> AbstractContextManager[None]:
    return explaining(path, "is truncated or damaged", ValueError, LookupError)


@dataclass
class _Parser:
    """Walks through the sections, and notes where the arrays lie without reading them."""

    path: Path
    data: mmap.mmap
    at: int
    binary: bool
    arrays: dict[str, LazyArray] = field(default_factory=dict)
    nodes: list[NDArray[Any]] = field(default_factory=list)  # along x, y and z
    origin: Sequence[float] = 0, 0, 0
    spacing: Sequence[float] = 1, 1, 1
    axes: list[Axis] = field(default_factory=list)  # of the arrays that follow: z, y and x

    def line(self) -> list[str]:
        """Read the words of the next line, past any block of metadata, or none at the end."""
        if not (found := LINE.match(self.data, self.at)):
            return []
        self.at = found.end()
        words = found[1][:1024].decode("latin-1").split()
        if words[0].upper() != "METADATA":
            return words
        self.at = next(BLANK_LINE.finditer(self.data, self.at - 1)).end()
        return self.line()

    def section(self, keyword: str, words: list[str]) -> None:
        count = math.prod(len(axis.points) for axis in self.axes if axis.points is not None)
        if keyword == "DATASET":
            if words[0].upper() not in GRIDS:
                raise NoFieldError(f"{self.path}: holds a {words[0]}, and no regular grid")
        elif keyword == "DIMENSIONS":
            cells = math.prod(max(1, int(size) - 1) for size in words)
            if cells > len(self.data):
                raise ValueError(f"it is too short for {cells:,} cells")
            self.nodes = [np.arange(int(size), dtype=float) for size in words[:3]]
        elif keyword == "ORIGIN":
            self.origin = list(map(float, words))
        elif keyword in ("SPACING", "ASPECT_RATIO"):
            self.spacing = list(map(float, words))
        elif keyword.endswith("_COORDINATES"):
            self.nodes["XYZ".index(keyword[0])] = self.values(int(words[0]), words[1])()
        elif keyword == "POINTS":
            self.take_points(self.values(3 * int(words[0]), words[1])())
        elif keyword in ("POINT_DATA", "CELL_DATA"):
            self.axes = [self.axis(axis, keyword == "CELL_DATA") for axis in (2, 1, 0)]
        elif keyword == "FIELD":
            for _ in range(int(words[1])):
                if (header := self.line()) != ["NULL_ARRAY"]:
                    name, width, tuples, kind = header
                    self.take_array(name, int(tuples), int(width), kind, int(tuples) == count > 1)
        elif keyword == "SCALARS":
            start = self.at
            if self.line()[0].upper() != "LOOKUP_TABLE":
                self.at = start
            self.take_array(words[0], count, int(words[2]) if words[2:] else 1, words[1], True)
        elif keyword in WIDTHS:
            self.take_array(words[0], count, WIDTHS[keyword], words[1], True)
        elif keyword == "TEXTURE_COORDINATES":
            self.take_array(words[0], count, int(words[1]), words[2], True)
        elif keyword in ("LOOKUP_TABLE", "COLOR_SCALARS"):
            self.values(int(words[1]) * (4 if keyword == "LOOKUP_TABLE" else count), "char")
        else:
            raise ValueError(f"it has an unknown section, {keyword[:20]!a}")

    def values(self, count: int, kind: str) -> Values:
        """Step over `count` numbers, and return what reads them."""
        start, dtype = self.at, np.dtype(">" + TYPES[kind.lower()])
        if self.binary:
            self.at += count * dtype.itemsize
        else:
            last = next(islice(WORD.finditer(self.data, start), count - 1, None), None)
            self.at = last.end() if last else len(self.data) + 1
        end = self.at
        if end > len(self.data) or count < 1:
            raise ValueError(f"it ends within an array of {count:,} numbers")

        def read() -> NDArray[Any]:
            with _explained(self.path):
                data = self.data[start:end]
                return np.frombuffer(data, dtype) if self.binary else np.array(data.split(), float)

        return cache(read)

    def skip_texts(self, count: int, kind: str) -> None:
        """Step over texts, which are a line each, or in binary follow their length."""
        for _ in range(count):
            if self.binary and kind != "variant":
                size = 8 >> (self.data[self.at] >> 6)  # of the length, by its first two bits
                length = int.from_bytes(self.data[self.at : self.at + size]) % 2 ** (8 * size - 2)
                self.at += size + length
            else:
                self.at = self.data.find(b"\n", self.at) + 1 or len(self.data) + 1
            if self.at > len(self.data):
                raise ValueError(f"it ends within an array of {count:,} texts")

    def axis(self, axis: int, of_cells: bool) -> Axis:
        """Give the coordinates of the nodes along an axis, or of the cells between them."""
        points = self.origin[axis] + self.spacing[axis] * self.nodes[axis].astype(float)
        if of_cells and len(points) > 1:
            points = (points[:-1] + points[1:]) / 2
        return Axis("xyz"[axis], points)

    def take_points(self, points: NDArray[Any]) -> None:
        mesh = points.reshape(*(len(nodes) for nodes in self.nodes[::-1]), 3).T
        self.nodes = [mesh[0, :, 0, 0], mesh[1, 0, :, 0], mesh[2, 0, 0, :]]
        regular = np.meshgrid(*self.nodes, indexing="ij")
        if not np.allclose(mesh, regular, 0, 1e-5 * np.abs(mesh).max()):
            raise NoFieldError(f"{self.path}: its points lie on no regular grid")

    def take_array(self, name: str, tuples: int, width: int, kind: str, on_grid: bool) -> None:
        """Note where an array of numbers lies, or step over one of texts or bits."""
        if kind.lower() in TEXTS or not tuples:
            self.skip_texts(tuples * width, kind.lower())
            return
        if kind.lower() == "bit":  # which binary files pack eight to a byte
            self.values(math.ceil(tuples * width / (8 if self.binary else 1)), "char")
            return
        read, name = self.values(tuples * width, kind), unquote(name)
        axes = self.axes if on_grid else []
        sizes = [len(axis.points) for axis in axes if axis.points is not None] or [tuples]
        shape = (*sizes, width) if width > 1 else tuple(sizes)
        array = LazyArray(shape, lambda index: read().reshape(shape)[index], lambda: axes)
        if on_grid and width in (2, 3):
            self.arrays |= components(name, array, len(sizes))
        else:
            self.arrays[name] = array
