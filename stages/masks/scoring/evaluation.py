"""The model on whole test pictures, beside the baseline and the rival."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stages import params
from stages.engine.scores import Counts, Evaluation, Rivalled, add_up
from stages.engine.splits import Twins
from stages.formats.images.gallery import COLUMNS, draw_cases
from stages.formats.images.pixels.stacks import IGNORED, Labels
from stages.masks.dataset.files import PATCHES, PATCHES_FORMAT, PICTURES, members
from stages.masks.model.overlap import WEIGHTS, of_class, outcomes, overall
from stages.masks.model.verdicts import Segmenter
from stages.masks.scoring.rival import TreeRival


class MaskEvaluation(Evaluation):
    def __init__(self, segmenter: Segmenter, facts: Mapping[str, Any]) -> None:
        self.segmenter, self.threshold, self.classes = (
            segmenter,
            facts["threshold"],
            len(facts["classes"]),
        )
        self.test, self.members = members("test"), dict[str, list[int]]()
        for number, row in self.test.items():
            self.members.setdefault(row["unit"], []).append(number)
        self.units, self.samples, hashed = list(self.members), len(self.test), hashlib.sha256()
        for pixels, labels in PICTURES.read(self.test):
            hashed.update(pixels.tobytes() + labels.tobytes())
        self.fingerprint, self.chosen = hashed.hexdigest(), {"threshold": self.threshold}
        self.twins = Twins(*PATCHES_FORMAT.read_json(PATCHES)["twins"])
        train = PICTURES["counts"][list(members("train"))]
        self.commonest, self.counted = 1 + train[:, 1:-1].sum(axis=0).argmax(), dict[int, Counts]()

        own = {it: overall(it, self.classes) for it in WEIGHTS}
        for n, kind in enumerate(facts["classes"]):
            own |= {f"class.{kind['name']}.{it}": of_class(it, n) for it in WEIGHTS}
        baseline = {
            f"baseline.{it}": overall(it, self.classes, "baseline_") for it in ("dice", "iou")
        }
        self.metrics, self.headline = own | baseline, [*WEIGHTS, "baseline.dice"]
        if (options := params.load("evaluate", Rivalled)).rival:
            shared = [it for it in own if it in (*WEIGHTS, options.main)]
            self.rival = TreeRival(segmenter.scaling, self.classes, self.members, shared)

    def score(self, unit: str) -> Counts:
        return add_up([self._counts(it) for it in self.members[unit]])

    def draw(self, totals: Counts, folder: Path) -> None:
        dice = {n: self.metrics["dice"].of(self._counts(n)) or 0.0 for n in self.test}
        ranked = sorted(
            (n for n in dice if self._counts(n)["hits_0"] < self._counts(n)["loss_count"]),
            key=dice.__getitem__,
        )
        parts = {
            "Best test pictures": ranked[::-1][:COLUMNS],
            "Worst test pictures": ranked[:COLUMNS],
        }
        rows = {
            heading: ((self.test[n]["name"], dice[n], *self._case(n)) for n in own)
            for heading, own in parts.items()
        }
        draw_cases(rows, folder / "cases.png")

    def _counts(self, number: int) -> Counts:
        if number not in self.counted:
            _, found, true = self._case(number)
            constant = outcomes(np.full_like(true, self.commonest), true, self.classes, "baseline_")
            own = outcomes(found, true, self.classes)
            self.counted[number] = {**own, **constant, "loss_count": np.sum(true != IGNORED)}
        return self.counted[number]

    def _case(self, number: int) -> tuple[np.ndarray, Labels, Labels]:
        ((pixels, true),) = PICTURES.read([number])
        return pixels, self.segmenter.labels(pixels, self.threshold), true
