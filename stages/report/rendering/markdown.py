"""A comparison in one screen of Markdown."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stages.console import counted, listed
from stages.engine.outputs.intervals import FEWEST_GROUPS
from stages.engine.outputs.standing import standing
from stages.report.comparison import Change, Comparison
from stages.report.markup import code, table
from stages.report.sides.results import Results
from stages.report.sides.staleness import differing

MOST_ROWS = 16
MOST_NAMES = 8
CLEAR = ("better", "worse")
TRAINING_COSTS = ("steps", "samples_per_second", "peak_memory_mb")


def render(comparison: Comparison) -> str:
    blocks = [f"### {verdict(comparison)}", _bullets(_findings(comparison))]
    if comparison.changes:
        blocks += [_metrics(comparison), _bullets(_small_print(comparison))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def verdict(comparison: Comparison) -> str:
    base, head = comparison.base, comparison.head
    if head.fault:
        return f"{head.fault.kind.capitalize()} metrics in {head.name}"
    main = comparison.changes[0]
    shown = _formatter(main)
    name, before, after = code(main.name), shown(main.before), shown(main.after)
    if not base.results:
        first = base.fault and base.fault.kind == "missing"
        return f"{'First metrics' if first else 'Nothing to compare with'}: {name} is {after}"
    opening = main.verdict.capitalize() if comparison.paired else "Different test data"
    doubt = f", but {base.name} is stale" if base.fault else ""
    movement = f"stayed at {after}" if before == after else f"went from {before} to {after}"
    return f"{opening}: {name} {movement}{doubt}"


def _findings(comparison: Comparison) -> Iterator[str]:
    base, head = comparison.base, comparison.head
    for side in (head, base):
        if side is base and side.fault and side.fault.kind == "missing":
            yield f"{side.name} has no metrics yet, so there is nothing to compare with."
        elif side.fault:
            yield f"**The metrics of {side.name} are {side.fault.kind}.** {side.fault.cause}"
        if side.results and (option := side.results.others.get("debug")):
            yield f"{side.name} is a debugging run ({code(option)}), not a full training."
    if (own := head.results) and (line := standing(own.main, own.metrics, own.counts, code)):
        yield f"In {head.name}, {line}."
    yield from comparison.remarks
    if not base.results or not head.results:
        return
    keys = differing(base.params, head.params)
    changes = (f"{code(it)} {_param(base.params, it)} → {_param(head.params, it)}" for it in keys)
    yield f"Parameters changed: {listed(changes, MOST_NAMES) or 'none'}."
    stages = differing(head.outputs, base.outputs)
    yield f"Stages whose results changed: {listed(map(code, stages), MOST_NAMES) or 'none'}."
    if not comparison.paired:
        yield "**The test data differ**, so the sides are not paired and nothing is judged."
    elif any(key.startswith("evaluate.") for key in keys):
        yield "**The scoring changed**, so a difference need not come from the model."


def _metrics(comparison: Comparison) -> str:
    base, head = comparison.base, comparison.head
    rows = [["metric", base.name, head.name, "difference", "95% interval", "verdict"]]
    for change in _shown(comparison):
        shown, before, after = _formatter(change), change.before, change.after
        difference = "" if before is None or after is None else shown(after - before, "+")
        interval = " to ".join(shown(end, "+") for end in change.interval or ())
        said = f"**{change.verdict}**" if change.verdict in CLEAR else change.verdict
        rows.append([code(change.name), shown(before), shown(after), difference, interval, said])
    columns = [0, 2] if not base.results else range(6 if comparison.paired else 3)
    return table([[row[n] for n in columns] for row in rows], right=range(1, 5))


def _shown(comparison: Comparison) -> list[Change]:
    """Choose the rows: the main metric, then those that changed before those that did not."""
    main, *others = comparison.changes
    kept = sorted(others, key=lambda change: change.verdict not in CLEAR)[: MOST_ROWS - 1]
    return [main, *(change for change in others if change in kept)]


def _small_print(comparison: Comparison) -> Iterator[str]:
    if (hidden := len(comparison.changes) - MOST_ROWS) > 0:
        yield f"`dvc metrics diff` shows {counted(hidden, 'more metric')}."
    before, after = _unjudged(comparison.base.results), _unjudged(comparison.head.results)
    if pairs := [
        f"{code(name)} {value if before.get(name, value) == value else f'{before[name]} → {value}'}"
        for name, value in after.items()
    ]:
        yield f"Not judged: {listed(pairs, MOST_NAMES)}."
    if comparison.paired and comparison.head.results:
        yield _meaning(comparison, len(comparison.head.results.units))


def _meaning(comparison: Comparison, units: int) -> str:
    groups = f"{counted(units, 'group')} of test data"
    if not any(change.interval for change in comparison.changes):
        return f"With {groups}, a change cannot be told from noise: that needs {FEWEST_GROUPS}."
    covered = f"The interval is a paired jackknife over {groups}. It covers the choice of test data"
    if comparison.same_weights:
        return f"{covered}, not the variance between seeds; both sides have the same weights."
    if not comparison.spreads:
        return f"{covered}, not the variance between seeds: `stagewise seeds 5` measures that."
    spread = comparison.spreads[-1]
    base, head = (
        [key for key in differing(spread.params, side.params) if key != "seed"]
        for side in (comparison.base, comparison.head)
    )
    since = min(base, head, key=len)
    age = f" with another {listed(map(code, since))}" if since else ""
    return (
        f"{covered}, and is widened by the variance between seeds, as measured over "
        f"{len(spread.seeds)} seeds{age}."
    )


def _unjudged(results: Results | None) -> dict[str, str]:
    if not results:
        return {}
    costs = {f"train.{key}": results.training.get(key) for key in TRAINING_COSTS}
    timings = {key: results.others.get(key) for key in ("seconds", "samples_per_second")}
    values = {**timings, **costs, **results.others}
    return {name: f"{it:.10g}" for name, it in values.items() if isinstance(it, int | float)}


def _formatter(change: Change) -> Callable[..., str]:
    """Make the formatter of a row's numbers, to four digits of its larger value."""
    size = max(abs(change.before or 0), abs(change.after or 0)) or 1
    places = 3 - math.floor(math.log10(size))
    style = f".{max(places, 0)}f" if -4 <= places <= 7 else ".3e"
    return lambda value, sign="": "none" if value is None else f"{value:{sign}z{style}}"


def _param(params: Mapping[str, Any], key: str) -> str:
    return code(params[key]) if key in params else "unset"


def _bullets(lines: Iterator[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
