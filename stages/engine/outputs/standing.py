"""Whether a model is ahead of its rival, in the same words for `evaluate` and for `report`."""

from collections.abc import Callable, Mapping

from stages.console import counted
from stages.engine.outputs.intervals import FEWEST_GROUPS, ROUNDING, half_width, jackknife
from stages.engine.outputs.metric_files import RIVAL, RIVALS
from stages.engine.outputs.reducers import Columns, Reducer, columns_of


def standing(
    main: str, metrics: Mapping[str, Reducer], counts: Columns, quote: Callable[[str], str] = str
) -> str | None:
    """Judge by the paired interval over the test units; None if the rival has no such metric."""
    if RIVAL + main not in metrics:
        return None
    totals, metric = {name: column.sum() for name, column in counts.items()}, metrics[main]
    ours, theirs = metric.of(totals), metrics[RIVAL + main].of(totals)
    if ours is None or theirs is None:
        return f"cannot tell the model from its rival: {quote(main)} has nothing to count"
    figures = f"on {quote(main)}: {ours:.4g} against {theirs:.4g}"
    rivals = {name: counts[RIVALS + name] for name in columns_of(metric)}
    if not (variance := jackknife(metric, rivals, counts)):
        units = counted(len(next(iter(counts.values()))), "test unit")
        lack = f"{units}, and an interval needs {FEWEST_GROUPS} that count"
        return f"cannot tell the model from its rival {figures}, from {lack}"
    difference, reach = ours - theirs, half_width([variance])
    place = "level with"
    if abs(difference) > max(reach, ROUNDING * abs(theirs)):
        place = "ahead of" if (difference > 0) == (metric.better == "higher") else "behind"
    interval = f"{difference - reach:+z.2g} to {difference + reach:+z.2g}"
    return f"the model is {place} its rival {figures} (95% interval of the difference: {interval})"
