"""Tokamak equilibria in the G-EQDSK format, through FreeQDSK."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stagewise.core.console import UserError, explaining
from stagewise.tasks.xpoint.readers.contents import Axis, Contents, in_memory
from stagewise.tasks.xpoint.readers.options import Reading

SUFFIXES = ".geqdsk", ".eqdsk", ".gfile"
# A line that ends in the grid's size, and one of five numbers with exponents. Fortran gives each
# size four columns, so that from 1000 on it touches the number before it.
SIZE = rb"(\d{1,4})(?: +|(?=\d{4}\s*\n))(\d{1,4})"
START = re.compile(rb"[^\n]*?" + SIZE + rb"\s*\n(?: *[-+]?\d*\.\d+[eEdD][-+]\d\d){5}\s*\n")


@contextmanager
def read_geqdsk(path: Path, _options: Reading) -> Iterator[Contents]:
    from freeqdsk import geqdsk

    data = path.read_bytes()
    if not (start := START.match(data)):
        raise UserError(
            f"{path}: is not G-EQDSK, whose first line ends in the grid's size, and whose second "
            "has five numbers"
        )
    # FreeQDSK insists on a title and a number before the size, which not every code writes.
    text = f"title 0 {int(start[1])} {int(start[2])}" + data[start.end(2) :].decode("latin-1")
    with (
        explaining(path, "cannot be read as G-EQDSK", ValueError, EOFError, TypeError),
        warnings.catch_warnings(action="ignore"),  # of values that have no bearing on ψ
    ):
        found = geqdsk.read(io.StringIO(text, newline=None))
    r = found.rleft + found.rdim * np.linspace(0, 1, found.nx)
    z = found.zmid + found.zdim * np.linspace(-0.5, 0.5, found.ny)
    arrays = {"psi": in_memory(np.asarray(found.psi, float), [Axis("R", r), Axis("Z", z)])}
    yield Contents("G-EQDSK", {None: lambda: arrays})
