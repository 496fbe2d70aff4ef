"""Two sides, metric by metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stages.engine.outputs.intervals import ROUNDING, half_width, jackknife
from stages.report.sides.results import Results
from stages.report.sides.side import Side
from stages.report.sides.spread import Spread, seed_variances

Verdict = Literal["better", "worse", "no clear change", "cannot tell", "not paired"]


@dataclass(frozen=True)
class Change:
    name: str
    before: float | None
    after: float | None
    verdict: Verdict = "not paired"
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Comparison:
    base: Side
    head: Side
    remarks: Sequence[str] = ()  # Markdown

    @cached_property
    def paired(self) -> bool:
        before, after = self.base.results, self.head.results
        return bool(before and after and before.same_test_data(after))

    @cached_property
    def same_weights(self) -> bool:
        before, after = (
            side.results and side.results.training.get("weights_sha256")
            for side in (self.base, self.head)
        )
        return bool(before) and before == after

    @cached_property
    def spreads(self) -> list[Spread]:
        """The distinct records of the variance between seeds."""
        before, after = self.base.spread, self.head.spread
        return [it for it in ([after] if before == after else [before, after]) if it]

    @cached_property
    def changes(self) -> list[Change]:
        """The change in each metric, with the main metric's first."""
        before, after = self.base.results, self.head.results
        if not after:
            return []
        if not before:
            return [Change(name, None, after.value(name)) for name in after.metrics]
        names = {**after.metrics, **before.metrics}
        return [self._change(name, before, after) for name in names]

    @property
    def passes(self) -> bool:
        """Whether the check passes. The head need not answer for what is wrong with the base."""
        return not self.head.fault and self.changes[0].verdict != "worse"

    def _change(self, name: str, base: Results, head: Results) -> Change:
        before, after, reducer = base.value(name), head.value(name), head.metrics.get(name)
        if not self.paired or not reducer or reducer != base.metrics.get(name):
            return Change(name, before, after)
        if before is None or after is None:
            lost = name == head.main and before is not None
            return Change(name, before, after, "worse" if lost else "cannot tell")
        if not (of_data := jackknife(reducer, base.counts, head.counts)):
            return Change(name, before, after, "cannot tell")
        of_seeds = seed_variances(name, [] if self.same_weights else self.spreads)
        reach = half_width([of_data, *of_seeds])
        difference = after - before
        verdict: Verdict = "no clear change"
        if abs(difference) > max(reach, ROUNDING * abs(before)):
            verdict = "better" if (difference > 0) == (reducer.better == "higher") else "worse"
        return Change(name, before, after, verdict, (difference - reach, difference + reach))
