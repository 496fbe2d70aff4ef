"""Running one of several copies of `stages` in one process: the installed one, or a project's."""

import importlib
import importlib.util
import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

INTERFACE = "stages/interface.py"
FLAG = re.compile(r"(?<![^\s(])--([a-z]+(?:-[a-z]+)*)")

_lock = threading.RLock()  # as sys.modules serves one copy at a time


class Error(Exception):
    """A mistake in the data, a file or an argument. The message names the cause and the way out."""


class Copy:
    """The `stages` package below `root`. A `fresh` one is imported anew, with any edits."""

    def __init__(self, root: Path, fresh: bool = False) -> None:
        self.root, self._is_apart = root.resolve(), fresh
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def running(self, calls: int = 1) -> Iterator[Any]:
        """Give its `stages.interface`. Warnings become Python's, of the line `calls` calls up."""
        heard: list[str] = []
        with _lock, self._in_place() if self._is_importable() else self._swapped_in():
            interface = importlib.import_module("stages.interface")
            try:
                with interface.silently(heard.append, Error):
                    yield interface
            except Error as error:
                raise Error(_as_keywords(str(error))) from None
        for message in map(_as_keywords, heard):
            if message.startswith("warning: "):
                warnings.warn(message.removeprefix("warning: "), stacklevel=3 + calls)
            else:
                logging.getLogger("stagewise").info(message)

    def _is_importable(self) -> bool:
        """Tell whether `import stages` gives this copy. One that was imported apart stays so."""
        spec = importlib.util.find_spec("stages")
        is_ours = spec and spec.origin and Path(spec.origin).resolve().parents[1] == self.root
        self._is_apart |= not is_ours and not self._modules
        return bool(is_ours) and not self._is_apart

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        """Keep its modules, in case it is needed later while another copy is swapped in."""
        yield
        self._modules = _modules_of({"stages"})

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        """Have imports find this copy, and a project's other modules, and then the former again."""
        names, search_path = {"stages"}, sys.path[:]
        if is_project(self.root):
            names |= {it.stem for it in self.root.glob("*.py")}
            names |= {it.parent.name for it in self.root.glob("*/__init__.py")} - {"stagewise"}
        others = _taken_out(names)
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self.root))
        try:
            yield
        finally:
            sys.path[:] = search_path
            self._modules = _taken_out(names)
            sys.modules.update(others)


def choose_copy(project: Path | None, task: str = "") -> Copy:
    """Take the project's copy, or else the nearest one that has the task."""
    if project is None:
        usable = [it for it in _roots() if (it / INTERFACE).is_file()]
        return Copy(next((it for it in usable if (it / "stages" / task).is_dir()), usable[0]))
    if not is_project(project):
        raise Error(f"{project}: is not the root of a project, which has stages/ and dvc.yaml")
    if not (project / INTERFACE).is_file():
        raise Error(
            f"{project}: its copy of stagewise is older than the Python interface; upgrade it, or "
            "run `stagewise predict --project`"
        )
    return Copy(project, fresh=True)


def is_project(folder: Path) -> bool:
    return (folder / "stages/cli.py").is_file() and (folder / "dvc.yaml").is_file()


def _roots() -> Iterator[Path]:
    """List where a copy may be: here, as for the command; on the path; or installed as editable."""
    yield from filter(is_project, [Path()])
    yield from map(Path, sys.path)
    for finder in sys.meta_path:
        if (spec := finder.find_spec("stages", [])) and spec.origin:
            yield Path(spec.origin).parents[1]
    yield Path(__file__).parents[1]


def _modules_of(packages: set[str]) -> dict[str, ModuleType]:
    return {n: it for n, it in sys.modules.copy().items() if n.partition(".")[0] in packages}


def _taken_out(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _modules_of(packages)}


def _as_keywords(message: str) -> str:
    return FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", message)
