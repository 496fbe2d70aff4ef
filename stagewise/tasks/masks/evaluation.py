"""The model on whole test pictures, beside the baseline and the rival."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core import params
from stagewise.core.scores import Counts, Evaluation, Rivalled, add_up
from stagewise.core.splits import Twins
from stagewise.io.images.stacks import IGNORED, Labels
from stagewise.tasks.masks.inference import Segmenter
from stagewise.tasks.masks.metrics import WEIGHTS, of_class, outcomes, overall
from stagewise.tasks.masks.plots import COLUMNS, draw_cases
from stagewise.tasks.masks.rival import TreeRival
from stagewise.tasks.masks.store import PATCHES, PATCHES_FORMAT, PICTURES, members


class MaskEvaluation(Evaluation):
    def __init__(self, segmenter: Segmenter, facts: Mapping[str, Any]) -> None:
        self.segmenter, self.classes = segmenter, len(facts["classes"])
        self.test, self.members = members("test"), dict[str, list[int]]()
        for number, row in self.test.items():
            self.members.setdefault(row["unit"], []).append(number)
        self.units, self.samples, hashed = list(self.members), len(self.test), hashlib.sha256()
        for pixels, labels in PICTURES.read(self.test):
            hashed.update(pixels.tobytes() + labels.tobytes())
        self.fingerprint, self.chosen = hashed.hexdigest(), {"threshold": facts["threshold"]}
        self.twins = Twins(*PATCHES_FORMAT.read_json(PATCHES)["twins"])
        train = PICTURES["counts"][list(members("train"))]
        self.commonest = 1 + train[:, 1:-1].sum(axis=0).argmax()  # the baseline's one answer
        self._counts = cache(self._count)

        own = {it: overall(it, self.classes) for it in WEIGHTS}
        for n, kind in enumerate(facts["classes"]):
            own |= {f"class.{kind['name']}.{it}": of_class(it, n) for it in WEIGHTS}
        baseline = {f"baseline.{it}": overall(it, self.classes, "baseline_") for it in WEIGHTS}
        del baseline["baseline.recall"]  # which marking everything cannot but win
        self.metrics, self.headline = own | baseline, [*WEIGHTS, "baseline.dice"]
        if (options := params.load("evaluate", Rivalled)).rival:
            shared = [it for it in own if it in (*WEIGHTS, options.main)]
            self.rival = TreeRival(segmenter.scaling, self.classes, self.members, shared)

    def score(self, unit: str) -> Counts:
        return add_up([self._counts(it) for it in self.members[unit]])

    def draw(self, totals: Counts, folder: Path) -> None:
        # A picture in which there is nothing, and nothing was found, has no Dice.
        scored = (n for n in self.test if (it := self._counts(n))["hits_0"] < it["loss_count"])
        dice = {n: self.metrics["dice"].of(self._counts(n)) or 0.0 for n in scored}
        ranked, rows = sorted(dice, key=dice.__getitem__), {}
        for heading, own in (("Best test pictures", ranked[::-1]), ("Worst test pictures", ranked)):
            rows[heading] = ((self.test[n]["name"], dice[n], *self._case(n)) for n in own[:COLUMNS])
        draw_cases(rows, folder / "cases.png")

    def _count(self, number: int) -> Counts:
        _, found, true = self._case(number)
        constant = outcomes(np.full_like(true, self.commonest), true, self.classes, "baseline_")
        return (
            outcomes(found, true, self.classes) | constant | {"loss_count": np.sum(true != IGNORED)}
        )

    def _case(self, number: int) -> tuple[np.ndarray, Labels, Labels]:
        ((pixels, true),) = PICTURES.read([number])
        return pixels, self.segmenter.labels(pixels, self.chosen["threshold"]), true
