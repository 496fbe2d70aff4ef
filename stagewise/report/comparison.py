"""Two sides, metric by metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stagewise.evaluation.intervals import difference
from stagewise.report.results import Results, Side, Spread, seed_variances

Verdict = Literal["better", "worse", "no clear change", "cannot tell", "not paired"]
Failure = Literal["main", "former main", "lost lead"]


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
    accepts_new_test_data: bool = False

    @cached_property
    def earlier(self) -> Results | None:
        """The base's results, under the head's names."""
        before, after = self.base.results, self.head.results
        return before.named_as_in(after) if before and after else before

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
        return [spread for spread in ([after] if before == after else [before, after]) if spread]

    @cached_property
    def changes(self) -> list[Change]:
        """The change in each metric, with the main metric's first."""
        before, after = self.earlier, self.head.results
        if not after:
            return []
        if not before:
            return [Change(name, None, after.value(name)) for name in after.metrics]
        is_renamed = before.main in after.former_names and after.main not in before.metrics
        names = dict.fromkeys(
            [before.main if is_renamed else after.main, *after.metrics, *before.metrics]
        )
        return [self._change(name, before, after) for name in names]

    @cached_property
    def worse(self) -> list[Change]:
        """The model's own metrics that are clearly worse, and the main one, whose ever it is."""
        head = self.head.results
        if not head:
            return []
        judged = {head.main, *filter(head.is_the_models, (change.name for change in self.changes))}
        worse = [change for change in self.changes if change.verdict == "worse"]
        return [change for change in worse if change.name in judged]

    @cached_property
    def failures(self) -> list[tuple[Change, Failure]]:
        """The changes that fail the check, the head's main metric first."""
        base, head = self.earlier, self.head.results
        if not base or not head or (self.accepts_new_test_data and not self.paired):
            return []
        found: list[tuple[Change, Failure]] = []
        for change in self.worse:
            if change.name in (head.main, base.main):
                found.append((change, "main" if change.name == head.main else "former main"))
            elif _is_ahead(base, change.name) and not _is_ahead(head, change.name):
                found.append((change, "lost lead"))
        return found

    @property
    def passes(self) -> bool:
        """Whether the check passes. The head need not answer for what is wrong with the base."""
        return not self.head.fault and not self.failures

    def _change(self, name: str, base: Results, head: Results) -> Change:
        before, after, reducer = base.value(name), head.value(name), head.metrics.get(name)
        is_renamed = name in head.former_names and name in base.metrics
        if not reducer or not (is_renamed or reducer == base.metrics.get(name)):
            return Change(name, before, after)
        if before is None or after is None:
            lost = name in (head.main, base.main) and before is not None
            return Change(name, before, after, "worse" if lost else "cannot tell")
        of_seeds = seed_variances(name, [] if self.same_weights else self.spreads)
        judged = difference(base.measured(name), head.measured(name), self.paired, of_seeds)
        return Change(name, before, after, *judged or ("cannot tell", None))


def _is_ahead(results: Results, name: str) -> bool:
    """Tell whether a metric is clearly better than its baseline."""
    if name not in results.baselines:
        return False
    lead = difference(results.measured(results.baselines[name]), results.measured(name))
    return bool(lead and lead.verdict == "better")
