"""The model on the test rows, beside the constant baseline."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from stages.engine.sample_evaluation import SampleEvaluation
from stages.engine.scores import Counts
from stages.engine.task import Task
from stages.formats.pictures import chart
from stages.table.model.network import Batches, ResidualMLP
from stages.table.model.objectives import Objective

BATCH = 4096
MOST_CLASSES = 20  # in the picture


class TableEvaluation(SampleEvaluation):
    def __init__(self, task: Task, model: ResidualMLP, test: Batches, objective: Objective) -> None:
        self.rows, self.target = test, task.facts["target"]
        places = np.array_split(np.arange(len(self.rows)), len(self.rows) // BATCH + 1)
        unit_of = np.concatenate([self.rows.read(it.tolist())[:, -1].astype(int) for it in places])
        units = {f"part_{n:02}": np.flatnonzero(unit_of == n).tolist() for n in np.unique(unit_of)}
        own, baseline = objective.metrics(""), objective.metrics("baseline_")
        metrics = own | {f"baseline.{name}": it for name, it in baseline.items()}
        super().__init__(task, model, metrics, units, BATCH)
        self.headline = [*own, f"baseline.{next(iter(own))}"]
        self.fingerprint = task.facts["fingerprint"]

    def draw(self, totals: Counts, folder: Path) -> None:
        classified, title = "classes" in self.target, f"{self.target['name']} in the test rows"
        name = "confusion.png" if classified else "predictions.png"
        with chart(folder / name, (6, 5.5), title) as axes:
            if classified:
                self._confusion(axes, totals["confusion"])
            else:
                self._scatter(axes)

    def _confusion(self, axes: Axes, counts: NDArray[np.int64]) -> None:
        shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MOST_CLASSES])
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.grid(False)
        axes.imshow(shares[np.ix_(shown, shown)], cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
            colour = "white" if shares[shown[row], shown[column]] > 0.6 else "black"
            size = min(12, 120 / len(shown))
            axes.text(column, row, f"{count or ''}", ha="center", va="center", c=colour, size=size)
        names = [self.target["classes"][code] for code in shown]
        names = [name if len(name) <= 28 else f"{name[:10]}…{name[-17:]}" for name in names]
        slant = 90 if max(map(len, names)) * len(names) > 50 else 0
        axes.set_xticks(range(len(names)), names, rotation=slant, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        some = f" (the {len(shown)} most frequent of {len(counts)})" * (len(shown) < len(counts))
        axes.set(xlabel="predicted", ylabel=f"true{some}")

    def _scatter(self, axes: Axes) -> None:
        inputs, answers = self.rows.batch(range(0, len(self.rows), len(self.rows) // BATCH + 1))
        outputs = self.model(inputs.to(next(self.model.parameters()).device))[:, 0].cpu()
        scale, mean = self.target["scale"], self.target["mean"]
        true, said = (it.double() * scale + mean for it in (answers, outputs))
        axes.scatter(true, said, 18 if len(true) < 500 else 5, alpha=0.5, lw=0)
        axes.axline((self.target["mean"],) * 2, slope=1, color="0.5", lw=1)
        axes.set(xlabel="true", ylabel="predicted")
