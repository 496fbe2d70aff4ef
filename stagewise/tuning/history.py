"""The trials that a search has ended, in a file from which it resumes."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from stagewise.core.files import Format
from stagewise.training.validation import Monitor

FORMAT = Format("stagewise.trials", 1)


@dataclass
class Trial:
    number: int
    values: dict[str, Any]  # by dotted key
    state: Literal["complete", "pruned", "failed"] = "complete"
    score: float | None = None  # of the weights that it kept or, if pruned, its best until then
    curve: list[tuple[int, float]] = field(default_factory=list)  # by epoch, the best so far
    seconds: float = 0  # of training


@dataclass
class History:
    path: Path
    metric: Monitor
    trials: list[Trial] = field(init=False)

    def __post_init__(self) -> None:
        stored = FORMAT.read_json(self.path)["trials"] if self.path.exists() else []
        self.trials = [Trial(**it) for it in stored]

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        contents = {"metric": self.metric.name, "trials": list(map(asdict, self.trials))}
        FORMAT.write_json(self.path, contents)

    @property
    def best(self) -> Trial | None:
        """Of the complete trials, and of equal ones the first."""
        complete = (it for it in self.trials if it.state == "complete")
        choose = max if self.metric.maximise else min
        return choose(complete, key=lambda it: it.score or 0.0, default=None)
