"""openPMD in ADIOS2's containers, through openPMD-api."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from stagewise.core.console import explaining, import_extra
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.readers import openpmd
from stagewise.tasks.xpoint.readers.contents import Arrays, Contents, Index, Stored
from stagewise.tasks.xpoint.readers.isolation import isolated

SUFFIXES = ".bp", ".bp4", ".bp5"


def is_adios(path: Path) -> bool:
    """Tell a container, which is a folder, by its index. A link to it may have any name."""
    return os.path.isfile(path / "md.idx") or (path.suffix in SUFFIXES and path.is_file())


@contextmanager
def read_adios(path: Path, _options: Reading) -> Iterator[Contents]:
    def meshes(number: int) -> Arrays:
        step, parts = call("describe", number)
        stored = {
            key: Stored(it[0], partial(call, "read", number, key)) for key, it in parts.items()
        }
        found = (openpmd.Component(key, it[1], stored[key]) for key, it in parts.items())
        return openpmd.arrays(path, step, found)

    api = import_extra("openpmd_api", f"{path}: reading ADIOS2")
    with (
        explaining(path, "is damaged, or not openPMD in ADIOS2", ChildProcessError),
        isolated(partial(_Series, api, path)) as call,
    ):
        steps = {number: partial(meshes, number) for number in call("numbers")}
        yield openpmd.contents(steps, sorted(path.glob("*")))


class _Series:
    def __init__(self, api: Any, path: Path) -> None:
        self.series = api.Series(str(path.resolve()), api.Access.read_only, '{"backend": "adios2"}')

    def numbers(self) -> list[int]:
        return list(self.series.iterations)

    def describe(self, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a step's attributes, and each component's shape and attributes."""
        return _attributes(self.series.iterations[number]), {
            key: (tuple(part.shape), _attributes(record) | _attributes(part))
            for key, (record, part) in self._components(number).items()
        }

    def read(self, number: int, key: str, index: Index) -> NDArray[Any]:
        values = self._components(number)[key][1].load_chunk()
        self.series.flush()
        return values[index]

    def _components(self, number: int) -> dict[str, tuple[Any, Any]]:
        return {
            name if record.scalar else f"{name}/{letter}": (record, part)
            for name, record in self.series.iterations[number].meshes.items()
            for letter, part in record.items()
        }


def _attributes(holder: Any) -> dict[str, Any]:
    return {name: holder.get_attribute(name) for name in holder.attributes}
