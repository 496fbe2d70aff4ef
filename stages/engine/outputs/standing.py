"""Whether a model is ahead of its rival, in the same words for `evaluate` and for `report`."""

from collections.abc import Callable, Mapping

from stages.console import counted
from stages.engine.outputs.intervals import FEWEST_GROUPS, difference
from stages.engine.outputs.metric_files import RIVAL
from stages.engine.outputs.reducers import Columns, Measured, Reducer

PLACES = {"better": "ahead of", "no clear change": "level with", "worse": "behind"}


def standing(
    main: str, metrics: Mapping[str, Reducer], counts: Columns, quote: Callable[[str], str] = str
) -> str | None:
    """Judge by the paired interval over the test units; None if the rival has no such metric."""
    if RIVAL + main not in metrics:
        return None
    ours, theirs = (Measured(metrics[name], counts) for name in (main, RIVAL + main))
    if ours.value is None or theirs.value is None:
        return f"cannot tell the model from its rival: {quote(main)} has nothing to count"
    figures = f"on {quote(main)}: {_figure(ours.value)} against {_figure(theirs.value)}"
    if not (lead := difference(theirs, ours)):
        units = counted(len(next(iter(counts.values()))), "test unit")
        lack = f"{units}, and an interval needs {FEWEST_GROUPS} that count"
        return f"cannot tell the model from its rival {figures}, from {lack}"
    place, interval = PLACES[lead.verdict], " to ".join(_figure(it, "+", 2) for it in lead.interval)
    return f"the model is {place} its rival {figures} (95% interval of the difference: {interval})"


def _figure(value: float, sign: str = "", digits: int = 4) -> str:
    """Round to some digits, but write 46,170 and not 4.617e+04."""
    return f"{float(f'{value:.{digits}g}'):{sign}z,.12g}"
