"""Damage sound files at random, and list each way to fail that is no clean refusal.

`python -m benchmarks.fuzzing json gkyl` tries those parsers for ten minutes each.
"""

import io
import pickle
import random
import resource
import signal
import struct
import sys
import time
import traceback
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import msgpack
import numpy as np
import pandas as pd

from stagewise.core.console import UserError
from stagewise.io.json_records import convert_json
from stagewise.io.text import Rejects
from stagewise.tasks.particles.readers import read_trajectories
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.options import Convert as TableOptions
from stagewise.tasks.table.ingest.readers import open_source
from stagewise.tasks.table.ingest.splits import find_repeats
from stagewise.tasks.tags.ingest.documents import read_records, to_document
from stagewise.tasks.tags.ingest.settings import Convert as TagOptions
from stagewise.tasks.tags.spec import check_data
from stagewise.tasks.xpoint.commands.export import export
from stagewise.tasks.xpoint.label import read_table
from stagewise.tasks.xpoint.readers.options import Reading

SECONDS, SLOWEST, MOST_MEMORY = 600, 5, 4 * 2**30
WORDS = [
    *rb"""[ ] { } " ' , ; : | \ \" [] {} [[ ]] null NaN NA 1e999 -0 \ud800 c( ... # <a>""".split(),
    *(b"\n", b"\r", b"\t", b" ", b"\0", b"\xff\xfe", b'"data":', b'"columns":', b'"target":'),
    *(struct.pack("<Q", it) for it in (0, 1, 3, 2**31, 2**63, 2**64 - 1)),
    *(struct.pack("<d", it) for it in (np.nan, np.inf, 1e308)),
]
ROWS = pd.DataFrame(
    {
        "title": ['a "b"', "c, d", "é\nf", "g"],
        "meshMajor": [["x", "y"], [0, 1], {"x": 1}, "x;y"],
        "i": [1.5, -2, None, 4],
        "j": pd.to_timedelta([1, 2, 30, 4], "h"),
        "day": ["01/02/2024", "13/02/2024", "", "5 Mar 24"],
        "target": list("abab"),
    }
)
Reader = Callable[[Path], object]


def table(path: Path, **options: object) -> None:
    settings = TableOptions.model_validate({"source": str(path), **options})
    with open_source(settings) as opened:
        find_repeats(Columns(opened, settings))


def tags(path: Path, **options: object) -> None:
    settings = TagOptions.model_validate({"set_aside": True, **options})
    check_data(settings.model_copy(update={"source": str(path)}))
    read = partial(to_document, fields=settings)
    deque((it.line() for it in read_records(path, settings, read, Rejects("", io.StringIO()))), 0)


def trajectories(path: Path) -> None:
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("run.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "|O", "fortran_order": False, "shape": (2,)}
        )
        member.write(path.read_bytes())
    deque(read_trajectories(Path("a.npz")), 0)


def json_files() -> Iterator[bytes]:
    for orient in ("records", "columns", "index", "split", "table", "values"):
        for indent in (0, 1):
            yield ROWS.to_json(orient=orient, indent=indent, date_format="iso").encode()
    yield ROWS.to_json(orient="records", lines=True, date_format="iso").encode()
    yield b'{"title": ["a", "b"], "meshMajor": [[1, 0], [0, 1]], "target": [1, 2]}'


def delimited_files() -> Iterator[bytes]:
    escaped = {"escapechar": "\\", "doublequote": False}
    for style in ({}, {"header": False}, {"index_label": False}, {"quoting": 2, **escaped}):
        yield from (ROWS.to_csv(sep=separator, **style).encode() for separator in ",\t; ")


def gkyl_files() -> Iterator[bytes]:
    pack = partial(np.array, dtype="<u8")
    for per_cell, stated in ((8, {"time": 1.5}), (32, {"polyOrder": 1, "basisType": "tensor"})):
        values, metadata = np.sin(np.arange(16.0 * per_cell)).tobytes(), msgpack.packb(stated)
        grid = pack([2, 2, 4, 4]), np.array([0.0, 0, 1, 1]), pack([8 * per_cell, 16])
        for kind, ranges in ((1, []), (3, [1, 1, 1, 4, 4, 16])):
            start = b"gkyl0" + pack([1, kind, len(metadata)]).tobytes() + metadata
            yield b"".join([start, *(it.tobytes() for it in (*grid, pack(ranges))), values])


def pickles() -> Iterator[bytes]:
    for types in (np.array([1, 2], object), np.int32(3), np.ones(2, "u1")):
        parts = np.fromiter([np.ones((2, 2, 2), "f4"), types], object)
        yield from (pickle.dumps(parts, protocol) for protocol in (2, 3, 4, 5))


TEXT_READERS: list[Reader] = [
    *(table, partial(table, header=False, target="7", backslashes=True)),
    *(tags, partial(tags, vectors=True, backslashes=True), partial(tags, labels=["t*"])),
]
PARSERS: dict[str, tuple[str, Callable[[], Iterator[bytes]], list[Reader]]] = {
    "json": (
        "a.json",
        json_files,
        [*TEXT_READERS, lambda it: convert_json(it, Path("b.jsonl"), None, Path("aside"))],
    ),
    "delimited": ("a.csv", delimited_files, [*TEXT_READERS, lambda it: list(read_table(it))]),
    "gkyl": (
        "a-field_1.gkyl",
        gkyl_files,
        [lambda it: export(it, Path("a.h5"), Reading.model_validate({}))],
    ),
    "pickles": ("a.pickle", pickles, [trajectories]),
}


def damaged(sound: bytes, rng: random.Random) -> bytes:
    data = bytearray(sound)
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        at = rng.randrange(min(len(data), rng.choice([200, 10**6])) + 1)
        source = rng.randrange(len(sound))
        piece = rng.choice([rng.randbytes(1), rng.choice(WORDS), sound[source : source + 30], b""])
        data[at : at + rng.choice([0, 1, len(piece), len(piece), rng.randrange(40)])] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def fuzz(parser: str, seconds: float) -> None:
    name, make, readers = PARSERS[parser]
    sound, rng, outcomes = list(make()), random.Random(), Counter[str]()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        Path(name).write_bytes(data := damaged(rng.choice(sound), rng))
        outcome, reader = "refused", rng.choice(readers)
        signal.alarm(SLOWEST)
        try:
            with redirect_stderr(io.StringIO()), suppress(UserError):
                reader(Path(name))
                outcome = "read"
        except (Exception, KeyboardInterrupt) as error:
            ours = [it for it in traceback.extract_tb(error.__traceback__) if "stagewise/" in it[0]]
            outcome = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
            if outcome not in outcomes:
                (kept := Path(mkdtemp(prefix="fuzzing-"), name)).write_bytes(data)
                print(f"{kept}: {outcome}: {str(error)[:200]}", flush=True)
        signal.alarm(0)
        outcomes[outcome] += 1
    print(f"{parser}: {outcomes.total():,} files: {dict(outcomes)}")


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    warnings.simplefilter("error")  # a user would see them
    with TemporaryDirectory() as folder, chdir(folder):
        for parser in sys.argv[1:] or PARSERS:
            fuzz(parser, SECONDS)


if __name__ == "__main__":
    main()
