"""Fields with known answers, and writers of the files that users bring."""

import functools
import struct
from pathlib import Path

import msgpack
import numpy as np
from scipy.optimize import linear_sum_assignment

from stagewise.tasks.xpoint.field.frame import Frame, Grid, with_field
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.simulate import Solver
from tests.projects import stagewise, table


def mesh(grid):
    return np.meshgrid(grid.axis(0), grid.axis(1), indexing="ij")


def box(nx=48, ny=40):
    """A periodic square of side 2π, whose cells are not square."""
    return Grid((nx, ny), spacing=(2 * np.pi / nx, 2 * np.pi / ny), periodic=(True, True))


def islands(grid, a=0.3, b=0.7):
    """ψ = cos(x − a) + cos(y − b), with X-points at (a, b + π) and (a + π, b)."""
    x, y = mesh(grid)
    psi = np.cos(x - a) + np.cos(y - b)
    return {"psi": psi, "bx": -np.sin(y - b), "by": np.sin(x - a), "jz": psi}


def random_flux(shape, seed, modes=4):
    """A smooth periodic ψ."""
    rng = np.random.default_rng(seed)
    kx, ky = np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in shape), indexing="ij")
    spectrum = np.fft.fft2(rng.standard_normal(shape)) * (np.hypot(kx, ky) <= modes)
    return np.fft.ifft2(spectrum).real


def save_islands(path, grid=None, keys=("bx", "by"), a=0.3, **extra):
    grid = grid or box()
    field = islands(grid, a)
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {key: field[key.lower()] for key in keys}
    np.savez(path, **{**arrays, "x": grid.axis(0), "y": grid.axis(1), **extra})
    return path


def save_run(folder, grid, times, psi_at):
    folder.mkdir(parents=True, exist_ok=True)
    for number, time in enumerate(times):
        arrays = {"psi": psi_at(time), "x": grid.axis(0), "y": grid.axis(1), "time": time}
        np.savez(folder / f"f_{number}.npz", **arrays)
    return folder


def tracked(*arguments):
    """The rows of `track`, with numbers as numbers and blanks as None."""

    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell or None

    rows = table(stagewise("track", *arguments).stdout)
    return [{column: value(cell) for column, cell in row.items()} for row in rows]


def save_cache(folder, number, grid, corners):
    """One frame of a reconClassifier cache."""
    folder.mkdir(parents=True, exist_ok=True)
    field = islands(grid)
    arrays = {"psi": field["psi"], "Bx": field["bx"], "By": field["by"], "Jz": field["jz"] / 7}
    arrays |= {"coords": [grid.axis(0), grid.axis(1)], "xpts": corners, "optsMax": [[0, 0]]}
    for name, values in arrays.items():
        np.save(folder / f"{number}_{name}.npy", values)
    (folder / f"{number}_fileName.txt").write_text("sim")


def gkyl_bytes(values, upper=None, metadata=None, blocks=None, version=1):
    """`blocks` are (first, last) cell indices from 1, for a file of type 3."""

    def words(*numbers):
        return struct.pack(f"<{len(numbers)}Q", *numbers)

    *cells, per_cell = values.shape
    packed = msgpack.packb(metadata) if metadata else b""
    data = b"gkyl0" + words(1, 3 if blocks else 1, len(packed)) + packed if version else b""
    data += words(values.itemsize // 4, len(cells), *cells)
    data += np.array([[0] * len(cells), upper or [1] * len(cells)], "<f8").tobytes()
    data += words(per_cell * values.itemsize, np.prod(cells))
    if not blocks:
        return data + values.tobytes()
    data += words(len(blocks))
    for first, last in blocks:
        block = values[tuple(slice(a - 1, b) for a, b in zip(first, last, strict=True))]
        data += words(*first, *last, block.size // per_cell) + block.tobytes()
    return data


def read(source, **options):
    """Every frame, by run."""
    return {run.name: list(run.frames()) for run in open_runs([Path(source)], Reading(**options))}


def only_frame(source, **options):
    ((frame,),) = read(source, **options).values()
    return frame


def hits(found, true, period, radius):
    """How many points pair up one to one, by the dense Hungarian method."""
    gaps = np.abs(np.reshape(found, (-1, 1, 2)) - np.reshape(true, (1, -1, 2)))
    far = np.linalg.norm(np.minimum(gaps, period - gaps), axis=-1) > radius
    return int((~far[linear_sum_assignment(far)]).sum())


def f1_between(ours, theirs, period, radius):
    """The F1 of two tables' X-points, paired within each file."""

    def points(rows, file):
        return [
            [float(r["i"]), float(r["j"])] for r in rows if (r["file"], r["kind"]) == (file, "X")
        ]

    files = {row["file"] for row in ours + theirs}
    paired = sum(hits(points(ours, f), points(theirs, f), period, radius) for f in files)
    return 2 * paired / sum(row["kind"] == "X" for row in ours + theirs)


def frame_of(field, grid):
    """A frame of this B, (2, nx, ny)."""
    empty = np.zeros(grid.shape, "f4")
    return with_field(Frame("a.npz", 0, 0.0, grid, *[empty] * 4), np.asarray(field, "f4"))


@functools.cache
def turbulence(size=192):
    """B of developed turbulence in a periodic box, with an rms of about 1."""
    solver = Solver(96, 0.015)
    state = solver.advance(solver.turbulence(np.random.default_rng(0), 4.5), 0.4)
    return solver.vectors(state, size)[0].astype("f4")


def with_noise(field, noise, share):
    drawn = noise.draw(Grid(field.shape[1:]), np.random.default_rng(0))
    return field + drawn * np.float32(share * np.sqrt((field**2).mean() / (drawn**2).mean()))


def f1_on_real_noise(found, outside):
    """The F1 of a table for a run of pic/turbulence, against the points of its quieter twin."""
    true = table((outside / "pic/turbulence-points.csv").read_text())
    both = ([{"kind": "X", **it, "file": it["frame"]} for it in its] for its in (found, true))
    return f1_between(*both, 160, radius=5)
