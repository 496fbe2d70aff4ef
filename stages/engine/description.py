"""What the commands know of a task: the `DESCRIPTION` in stages/NAME/project.py, if it has one.

Every command imports each project.py, so that file imports the heavy parts inside its functions.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from stages.engine.search import Tune
from stages.params import Project, Section

PACKAGE = Path(__file__).parents[1]
TOP = ""  # the name of the section whose keys stand at the top level

Sections = dict[str, type[Section]]


class ReleasedFlags(Section):
    """The flags that `predict` takes for a task that declares none, as it did in 0.3.0."""

    threshold: float | None = Field(None, ge=0, le=1)
    zoom: float | None = Field(None, ge=0.01, le=8)
    steps: int | None = Field(None, ge=1)
    trajectory: str | None = None
    key: str | None = None
    pattern: str | None = None
    frames: str | None = None
    periodic: str | None = None
    subcells: int | None = None
    basis: str | None = None
    poly_order: int | None = None


@dataclass(frozen=True)
class Converter:
    """A task's part in `stagewise convert SRC DEST.h5`."""

    what: str  # that it converts, for messages
    write: Callable[[Path, Path, Any], str]  # takes SRC, DEST and the flags; says what it wrote
    flags: type[Section] = Section
    recognises: Callable[[Path], bool] | None = None  # None takes whatever no other task does


@dataclass(frozen=True)
class Command:
    """A command of the task's own. The name and the docstring of `run` are its name and help."""

    run: Callable[[list[Path], Path | None, Path | None, Any], None]  # INPUT, --out, --plot, flags
    flags: type[Section]


@dataclass(frozen=True)
class Preset:
    """Parameters that work together, for `init --preset`."""

    values: Mapping[str, Any]  # by dotted key
    extra: str = ""  # of stagewise, whose packages the project then needs


@dataclass(frozen=True)
class Description:
    """A task's commands and flags. A field of a class of flags is one, such as `--poly-order`."""

    predict: type[Section] = ReleasedFlags
    convert: Converter | None = None
    commands: Sequence[Command] = ()
    search_space: Mapping[str, Any] = field(  # the default of `tune.space`
        default_factory=lambda: {"train.lr": "0.0001..0.03:log"}
    )

    # The rest is for `stagewise init`.
    sections: Callable[[], Sections] = dict  # of the data stages and evaluate, in their order
    # Takes the `convert` section, and fails on bad data. After a Question, `init` goes on.
    check_data: Callable[[Any], object] = lambda _settings: None
    # Takes the `convert` section, and gives lines for .dvcignore.
    dvcignore: Callable[[Any], str] = lambda _settings: ""
    # Takes the `convert` section, and may choose `evaluate.main` for the user's data.
    main_metric: Callable[[Any], str | None] = lambda _settings: None
    # Takes the `convert` section, and names the extras of stagewise that the user's data needs.
    extras: Callable[[Any], Sequence[str]] = lambda _settings: ()
    presets: Mapping[str, Preset] = field(default_factory=dict)
    headline: Sequence[str] = ()  # the metrics of `make experiments`, that of validation first
    path_parameters: Sequence[str] = ("convert.source", "train.init_from")
    data_link: Path | None = None  # through which a folder of the user's is read


def descriptions() -> dict[str, Description]:
    modules = {
        path.parent.name: importlib.import_module(f"stages.{path.parent.name}.project")
        for path in sorted(PACKAGE.glob("*/project.py"))
    }
    return {task: it.DESCRIPTION for task, it in modules.items() if hasattr(it, "DESCRIPTION")}


def describe(task: str) -> Description:
    return descriptions().get(task, Description())


def all_sections(task: str) -> Sections:
    """Gather the task's sections and the shared ones, in the order of the pipeline."""
    from stages.engine.distributed.runtime import Runtime
    from stages.engine.task import find_task  # which imports torch
    from stages.engine.training.options import Amp, Train

    own, model = describe(task).sections(), find_task(task, "params.yaml").Settings
    last = {"evaluate": own.pop("evaluate")} if "evaluate" in own else {}
    shared: Sections = {"model": model, "train": Train, **last, "runtime": Runtime}
    return {TOP: Project, "amp": Amp, **own, **shared, "tune": Tune}


def dotted_keys(sections: Mapping[str, type[Section]]) -> list[str]:
    return [f"{n}.{key}".lstrip(".") for n, kind in sections.items() for key in kind.model_fields]
