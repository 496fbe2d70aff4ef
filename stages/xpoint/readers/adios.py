"""openPMD in ADIOS2's containers, through openPMD-api."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from stages.console import explaining, import_extra
from stages.xpoint.ingest.options import Reading
from stages.xpoint.readers import openpmd
from stages.xpoint.readers.contents import Arrays, Contents, Index, Stored

SUFFIXES = ".bp", ".bp4", ".bp5"
SETTINGS = json.dumps({"backend": "adios2", "defer_iteration_parsing": True})


def is_adios(path: Path) -> bool:
    """Tell a container, which is a folder, by its index. A link to it may have any name."""
    return (path / "md.idx").is_file() or (path.suffix in SUFFIXES and path.is_file())


@contextmanager
def read_adios(path: Path, _options: Reading) -> Iterator[Contents]:
    api = import_extra("openpmd_api", f"{path}: reading ADIOS2")
    with (
        explaining(path, "cannot be read as openPMD in ADIOS2", api.Error, RuntimeError),
        closing(api.Series(str(path.resolve()), api.Access.read_only, SETTINGS)) as series,
    ):
        steps = {number: partial(_meshes, path, series, number) for number in series.iterations}
        yield openpmd.contents(steps, sorted(path.glob("*")))


def _meshes(path: Path, series: Any, number: int) -> Arrays:
    def read(part: Any, index: Index) -> NDArray[Any]:
        values = part.load_chunk()
        series.flush()
        return values[index]

    step, found = series.iterations[number].open(), []
    for name, record in step.meshes.items():
        parts = {f"{name}/{letter}": it for letter, it in record.items()}
        for key, part in ({name: record} if record.scalar else parts).items():
            values = Stored(tuple(part.shape), partial(read, part))
            found.append(openpmd.Component(key, _attributes(record) | _attributes(part), values))
    return openpmd.arrays(path, _attributes(step), found)


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.get_attribute(name) for name in holder.attributes}
