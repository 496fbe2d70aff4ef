"""The frames in a LAMMPS text dump or an extended XYZ file, and writing such a dump."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining, note
from stagewise.core.files import atomic_file
from stagewise.io.text import DAMAGE, PACKED_SUFFIXES, unpacked
from stagewise.tasks.particles.box import AXES, Array
from stagewise.tasks.particles.trajectories import Trajectory

LAMMPS_SUFFIXES = ".lammpstrj", ".dump"
XYZ_SUFFIXES = ".xyz", ".extxyz"
HEAD_BYTES = 256  # within which a dump counts its atoms
XYZ_KEY = re.compile(r'(\w+)\s*[=:]\s*(?:"([^"]*)"|(\S+))')
XYZ_COLUMNS = "species:S:1:pos:R:3"  # of a file that names none
TILTED = "the box is tilted (triclinic), and only a box with right angles can be simulated"


@dataclass(frozen=True)
class Frame:
    atoms: NDArray[np.void]  # a record for each, with the file's columns
    bounds: Array | None  # [axis, (lower, upper)]
    sides: list[str]  # for each axis, as in LAMMPS: pp, ff, fs, …; empty if the file does not say
    timestep: int | None
    time: float | None


def plain_suffix(path: Path) -> str:
    """Give `.xyz` for `a.xyz.gz` too."""
    return (path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path).suffix.lower()


def is_dump(path: Path) -> bool:
    """Tell a LAMMPS dump or an XYZ file by its suffix, and a dump of any name by its start."""
    if not path.is_file():
        return False
    with explaining(path, "cannot be unpacked", *DAMAGE), path.open("rb") as file:
        is_archive = file.peek(2).startswith(b"PK")  # such as an npz file
        head = b"" if is_archive else unpacked(file, path).read(HEAD_BYTES)
    if b"ITEM: NUMBER OF" in head:  # which may be of bonds or contacts
        return b"ITEM: NUMBER OF ATOMS" in head
    return plain_suffix(path) in (*LAMMPS_SUFFIXES, *XYZ_SUFFIXES)


class Lines:
    """A file's lines, counted. It raises EOFError where the file ends too soon."""

    def __init__(self, stream: Iterable[str]) -> None:
        self._stream, self.number = iter(stream), 0

    def take(self, count: int) -> list[str]:
        lines = list(islice(self._stream, count))
        self.number += len(lines)
        if len(lines) < count:
            raise EOFError
        return lines

    def header(self) -> str:
        """Take a line that cannot be the file's last."""
        (line,) = self.take(1)
        if not line.endswith("\n"):
            raise EOFError
        return line.strip()

    def next_frame(self) -> str | None:
        """Take the first line of a frame, if one follows."""
        for line in self._stream:
            self.number += 1
            if line.strip():
                return line.strip()
        return None


@contextmanager
def _open_lines(path: Path) -> Iterator[Lines]:
    with explaining(path, "cannot be unpacked", *DAMAGE), path.open("rb") as file:
        yield Lines(io.TextIOWrapper(unpacked(file, path), "utf-8-sig", errors="replace"))


def read_frames(path: Path, quiet: bool = False) -> Iterator[Frame]:
    """Yield a file's whole frames. A run that was stopped may have left a part of one more."""
    is_xyz = plain_suffix(path) in XYZ_SUFFIXES
    parse, kind = (_xyz_frame, "XYZ") if is_xyz else (_lammps_frame, "a LAMMPS text dump")
    with _open_lines(path) as lines:
        while first := lines.next_frame():
            where = f"{path}, the frame at line {lines.number:,}"
            try:
                with explaining(where, f"is not {kind}", ValueError):
                    frame = parse(where, first, lines)
            except EOFError:
                if not quiet:
                    note(f"{where}: is cut short by the file's end, and is left out")
                return
            yield frame


def _lammps_frame(where: str, line: str, lines: Lines) -> Frame:
    items: dict[str, str] = {}
    bounds, sides = None, []
    while not line.startswith("ITEM: ATOMS"):
        if line.startswith("ITEM: BOX BOUNDS"):
            sides = re.findall(r"\b[pfsm]{2}\b", line)
            rows = np.array([lines.header().split() for _ in AXES], float)
            if "abc origin" in line or rows[:, 2:].any():
                raise UserError(f"{where}: {TILTED}")
            bounds = rows[:, :2]
        elif "ITEM: ".startswith(line[:6]):
            items[line.removeprefix("ITEM: ")] = lines.header()
        else:
            raise ValueError(f"expected ITEM:, and not {line[:40]!r}")
        line = lines.header()
    if bounds is None or not {"TIMESTEP", "NUMBER OF ATOMS"} <= items.keys():
        raise ValueError("it lacks its TIMESTEP, NUMBER OF ATOMS or BOX BOUNDS")
    atoms = _atoms(lines.take(int(items["NUMBER OF ATOMS"])), line.split()[2:])
    time = float(items["TIME"]) if "TIME" in items else None
    return Frame(atoms, bounds, sides, int(items["TIMESTEP"]), time)


def _xyz_frame(where: str, count: str, lines: Lines) -> Frame:
    keys = {key.lower(): quoted or bare for key, quoted, bare in XYZ_KEY.findall(lines.header())}
    fields, names = keys.get("properties", XYZ_COLUMNS).split(":"), list[str]()
    for name, width in zip(fields[::3], map(int, fields[2::3]), strict=True):
        parts = [f"{name}[{place}]" for place in range(width)] if width > 1 else [name]
        names += AXES[:width] if name.lower() in ("pos", "positions") else parts
    atoms = _atoms(lines.take(int(count)), names, "properties" not in keys)

    bounds, sides = None, []
    if "lattice" in keys:
        cell = np.array(keys["lattice"].split(), float).reshape(3, 3)
        lengths = cell.diagonal()
        if abs(cell - np.diag(abs(lengths))).max() > 1e-9 * lengths.max():
            raise UserError(f"{where}: {TILTED}")
        origin = np.array(keys.get("origin", "0 0 0").split(), float)
        bounds = np.column_stack([origin, origin + lengths])
        for flag, length in zip(keys.get("pbc", "T T T").split(), lengths, strict=True):
            sides.append("ss" if not length else "pp" if flag[0] in "Tt1" else "ff")
    timestep, time = keys.get("timestep", keys.get("step")), keys.get("time")
    return Frame(
        atoms,
        bounds,
        sides,
        int(timestep) if timestep and timestep.isdigit() else None,  # or it is the step's length
        float(time.rstrip(",")) if time else None,
    )


def _atoms(rows: list[str], names: list[str], may_have_more: bool = False) -> NDArray[np.void]:
    """Parse a row for each atom. A column holds text if its first value starts with a letter."""
    if not rows:
        raise ValueError("it has no atoms")
    if not rows[-1].endswith("\n") and _is_cut(rows):
        raise EOFError
    first = rows[0].split()
    if len(first) < len(names):
        raise ValueError(f"the first atom has {len(first)} values for the columns {names}")
    kinds = ["U32" if value[0].isalpha() else "f8" for value in first]
    used = range(len(names)) if may_have_more else None
    atoms = np.loadtxt(rows, list(zip(names, kinds, strict=False)), None, usecols=used, ndmin=1)
    if len(atoms) < len(rows):
        raise ValueError("it has empty lines among its atoms")
    return atoms


def _is_cut(rows: list[str]) -> bool:
    """Tell whether the last row has fewer values than the others, or too few digits at its end."""
    *others, last = (row.replace("-", "").split() or [""] for row in rows)
    if not others or len(last) < len(others[0]):
        return True
    return bool(len(last[-1]) < np.quantile([len(values[-1]) for values in others], 0.05))


def write_dump(path: Path, trajectories: Iterable[Trajectory]) -> None:
    """Write one trajectory, which has its box, as a LAMMPS text dump."""
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as stream:
        for place, trajectory in enumerate(trajectories):
            if place:
                raise UserError(f"{path}: a dump holds one rollout; choose it with --trajectory")
            stream.writelines(_dump_lines(trajectory))


def _dump_lines(run: Trajectory) -> Iterator[str]:
    assert run.box
    steps, count, dim = run.positions.shape
    flags = [*run.box.boundary.split(), "pp"][:3]
    bounds = [*run.box.bounds.tolist(), [-0.5, 0.5]][:3]  # as LAMMPS has z in 2-D
    columns = {"id": np.arange(count) + 1 if run.ids is None else run.ids, "type": run.types}
    if run.type_names:
        columns["typelabel"] = np.array(run.type_names)[run.types - 1]
    timesteps = np.arange(steps) if run.timesteps is None else run.timesteps
    for step, frame in enumerate(run.positions):
        if run.times is not None:
            yield f"ITEM: TIME\n{run.times[step]}\n"
        yield f"ITEM: TIMESTEP\n{timesteps[step]}\nITEM: NUMBER OF ATOMS\n{count}\n"
        yield f"ITEM: BOX BOUNDS {' '.join(flags)}\n"
        yield from (f"{lower} {upper}\n" for lower, upper in bounds)
        table = columns | run.properties | dict(zip(AXES[:dim], frame.T, strict=True))
        yield f"ITEM: ATOMS {' '.join(table)}\n"
        yield from (" ".join(map(str, row)) + "\n" for row in zip(*table.values(), strict=True))
