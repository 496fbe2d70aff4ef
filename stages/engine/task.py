"""What a task gives the engine. `task: name` finds the class `TASK` in stages/name/task.py."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from torch import Tensor, nn

from stages.console import UserError, refuse_flags
from stages.engine.scores import Counts, Evaluation, Formula, Ratio
from stages.params import Section

PACKAGE = Path(__file__).parents[1]


class Samples(Protocol):
    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """One sample. Whatever is random about it must come from `rng`."""


@dataclass(frozen=True)
class Request:
    """What `stagewise predict` was asked. `options` has the flags given that a task interprets."""

    inputs: Sequence[Path]
    out: Path | None
    plot: Path | None
    options: Mapping[str, Any]

    def accept(self, what: str, *flags: str) -> None:
        """Refuse any other flag but --out, as having no meaning for `what`."""
        refuse_flags({*self.options, *(["plot"] if self.plot else [])} - set(flags), what)


class Task(Protocol):
    """The engine owns the order of samples, seeds, precision, devices, stopping and logging.

    It calls `validate`, `calibrate`, `evaluation` and `predict` with the model on its device, in
    evaluation mode and at the precision it was trained in. Import what only the last two need
    inside them, so that editing it does not retrain.
    """

    Settings: ClassVar[type[Section]]
    """The `model` section of params.yaml."""

    sources: ClassVar[Sequence[str]]
    """The files below stages/ that give the weights their meaning."""

    valid_metrics: ClassVar[Mapping[str, Ratio | Formula]]
    """What can be monitored beside `valid_loss`, from the counts that `validate` returns."""

    settings: Any
    facts: dict[str, Any]
    """Plain values taken from the data, such as thresholds. The model file keeps them."""

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None: ...

    def dataset(self, split: Literal["train", "valid"]) -> Samples: ...

    def collate(self, samples: list[Any]) -> Any: ...

    def build_model(self) -> nn.Module:
        """It may have `rate_factors`: shares of train.lr, by how the weights' names begin."""

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, float]:
        """A sum and what it is to be divided by, so that batches of any size add up."""

    def validate(self, model: nn.Module, batch: Any) -> Counts:
        """The loss as `loss_sum` and `loss_count`, and the counts for `valid_metrics`."""

    def calibrate(self, model: nn.Module) -> None:
        """Add to `facts` what is chosen on validation data once the weights are final."""

    def evaluation(self, model: nn.Module) -> Evaluation: ...

    def predict(self, model: nn.Module, request: Request) -> None: ...


def find_task(name: str, where: object) -> type[Task]:
    """`where` is the file that names the task."""
    known = sorted(path.parent.name for path in PACKAGE.glob("*/task.py"))
    known.remove("engine")
    if name not in known:
        raise UserError(f"{where}: there is no task {name!r} here, only {', '.join(known)}")
    task: type[Task] = importlib.import_module(f"stages.{name}.task").TASK
    return task
