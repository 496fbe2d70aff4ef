"""A test as the metric files have it, and how its model stands to the baseline and the rival."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from stagewise.core.console import counted
from stagewise.core.metric_files import BASELINE, RIVAL
from stagewise.core.scores import TOLERANCE
from stagewise.evaluation.intervals import (
    FEWEST_UNITS,
    Columns,
    Gain,
    Measured,
    Reducer,
    gain,
    read_reducer,
)

SIZEABLE = 0.05  # of the way from the baseline to a perfect score

Quote = Callable[[str], str]  # writes a metric's name


@dataclass(frozen=True)
class Standing:
    main: str
    tolerance: float
    metrics: Mapping[str, Reducer]  # the main one first
    baselines: Mapping[str, str]  # by the metric that each is the baseline of
    counts: Columns  # [unit]
    # If it stands for several seeds: the test of each, whose metrics are averaged.
    replicates: Sequence["Standing"] = field(default=(), kw_only=True)

    @classmethod
    def read(cls, schema: Mapping[str, Any], counts: Columns, **more: Any) -> Self:
        """Read a schema. A metric a.b names its baseline, or has baseline.a.b or baseline.a_b."""
        main, entries = schema["main"], {str(entry["name"]): entry for entry in schema["metrics"]}
        metrics = {name: read_reducer(entries[name]) for name in (main, *entries)}
        baselines = {}
        for name, entry in entries.items():
            usual = BASELINE + name, BASELINE + name.replace(".", "_")
            for other in (*usual, entry.get("baseline")):
                if other in entries:
                    baselines[name] = other
        tolerance = float(entries[main].get("tolerance", TOLERANCE))
        return cls(main, tolerance, metrics, baselines, counts, **more)

    @property
    def unit_count(self) -> int:
        return len(next(iter(self.counts.values())))

    def measured(self, name: str) -> Measured:
        runs = [run.measured(name) for run in self.replicates]
        return Measured(self.metrics[name], self.counts, runs)

    def value(self, name: str) -> float | None:
        return self.measured(name).value if name in self.metrics else None

    def is_the_models(self, name: str) -> bool:
        """Tell the model's own metrics from those of a baseline or the rival."""
        return not name.startswith((BASELINE, RIVAL)) and name not in self.baselines.values()

    def lead(self, name: str) -> Gain | None:
        """Measure a metric against its baseline, if it has one."""
        if name not in self.baselines:
            return None
        return gain(self.measured(self.baselines[name]), self.measured(name))

    @property
    def with_baseline(self) -> str | None:
        """The main metric or, if that has no baseline, the first that has."""
        return next(filter(self.lead, self.metrics), None)

    def beats_baseline(self, narrowly: bool = False) -> bool:
        """Tell whether its lead is clear, or else sizeable. With `narrowly`, any lead will do."""
        if not (name := self.with_baseline) or not (lead := self.lead(name)):
            return True
        baseline = self.value(self.baselines[name]) or 0
        is_share = self.metrics[name].better == "higher" and baseline <= 1
        room = 1 - baseline if is_share else abs(baseline)  # up to a perfect score
        return lead.value > (0 if lead.is_clear or narrowly else SIZEABLE * room)

    def short_of_baseline(self, quote: Quote = str) -> str | None:
        """Say that the model does not beat its baseline, or not clearly; None if it does."""
        if not (name := self.with_baseline) or not (lead := self.lead(name)):
            return None
        figures = self.figures(name, self.baselines[name], quote)
        if not self.beats_baseline():
            unless = ", unless `folds` show a lead" if lead.value > 0 else ""
            consequence = f"so `report --check` fails{unless}"
            return f"the model does not beat its baseline {figures}, {consequence}"
        if lead.reach is not None and not lead.is_clear:
            return f"the model's lead over its baseline may be chance {figures}"
        return None

    def against_rival(self, quote: Quote = str) -> str | None:
        """Judge by the paired interval over the test units; None if the rival lacks the metric."""
        main, rival = self.main, RIVAL + self.main
        if rival not in self.metrics:
            return None
        if not (lead := gain(self.measured(rival), self.measured(main))):
            return f"cannot tell the model from its rival: {quote(main)} has nothing to count"
        figures = self.figures(main, rival, quote)
        if lead.reach is None:
            units = counted(self.unit_count, "test unit")
            lack = f"{units}, and an interval needs {FEWEST_UNITS} that count"
            return f"cannot tell the model from its rival {figures}, from {lack}"
        if lead.is_clear:
            place = "is ahead of" if lead.value > 0 else "is behind"
        elif abs(lead.value) + lead.reach <= self.tolerance * abs(self.value(rival) or 0):
            place = "is level with"
        else:
            place = "cannot be told from"
        change = lead.value if self.metrics[main].better == "higher" else -lead.value
        interval = " to ".join(figure(change + end, "+", 2) for end in (-lead.reach, lead.reach))
        return f"the model {place} its rival {figures} (95% interval of the difference: {interval})"

    def figures(self, name: str, other: str, quote: Quote) -> str:
        own, others = (figure(self.value(each) or 0) for each in (name, other))
        return f"on {quote(name)}: {own} against {others}"


def figure(value: float, sign: str = "", digits: int = 4) -> str:
    """Round to some digits, but write 46,170 and not 4.617e+04."""
    return f"{float(f'{value:.{digits}g}'):{sign}z,.12g}"
