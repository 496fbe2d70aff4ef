"""A comparison in Markdown: what a reviewer reads in ten seconds, and the rest, folded away."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewise.core.console import counted, listed
from stagewise.core.dvc_yaml import differing
from stagewise.core.metric_files import FOLD_COLUMN, POSITION, TWINS
from stagewise.core.redaction import masked
from stagewise.core.splits import percent
from stagewise.evaluation.intervals import FEWEST_UNITS
from stagewise.evaluation.standing import figure
from stagewise.pipeline.inputs import FINGERPRINTS
from stagewise.report.comparison import FAILING, Change, Comparison
from stagewise.report.markup import code, table
from stagewise.report.results import NO_SETTINGS, Results

FIRST_ROWS, MOST_ROWS = 3, 60  # of the first table, and of the folded one
MOST_VALUES = 6  # of changed parameters, beyond which the first lines only name them
MOST_NAMES = 8
FOLDED = "All metrics, and how they were judged"
TRAINING_COSTS = ("steps", "samples_per_second", "peak_memory_mb")
IN_A_ROW = {
    "better": "**better**",
    "possible loss": "cannot tell",
    "unproven": "unproven loss",
    "worse": "**worse**",
}
FAILURES = {
    "main": "",
    "former main": ", and it was the main metric",
    "lost lead": ", and is no longer ahead of its baseline",
}


def render(comparison: Comparison, samples: str = "") -> str:
    blocks = [summary(comparison), samples]
    if rest := details(comparison):
        blocks.append(f"<details><summary>{FOLDED}</summary>\n\n{rest}\n\n</details>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary(comparison: Comparison) -> str:
    findings = [*_warnings(comparison), *_what_changed(comparison), *_standing(comparison)]
    blocks = [f"### {verdict(comparison)}", _bullets(findings)]
    if comparison.changes:
        blocks.append(_metrics(comparison, _first_rows(comparison)))
    return "\n\n".join(filter(None, blocks))


def details(comparison: Comparison) -> str:
    if not comparison.changes:
        return _bullets(comparison.remarks)
    rows = _metrics(comparison, _telling(comparison)[:MOST_ROWS])
    return "\n\n".join(filter(None, [rows, _bullets(_small_print(comparison))]))


# The heading


def verdict(comparison: Comparison) -> str:
    base, head = comparison.base, comparison.head
    if head.fault:
        return f"{head.fault.kind.capitalize()} metrics in {head.name}"
    is_accepted = comparison.accepts_loss and (comparison.failures or comparison.useless)
    accepted = " (accepted)" if is_accepted else ""
    if (results := comparison.useless) and (name := results.with_baseline):
        scores = Change(name, results.value(results.baselines[name]), results.value(name))
        baseline, model = map(_formatter(scores), (scores.before, scores.after))
        figures = f"{code(name)} is {model} against {baseline}"
        slight = ", a lead too slight to count" if results.beats_baseline(narrowly=True) else ""
        return f"No better than its baseline{accepted}: {figures}{slight}"

    change, failure = (*comparison.failures, (comparison.changes[0], "main"))[0]
    if not base.results:
        first = base.fault and base.fault.kind == "missing"
        opening = "First metrics" if first else "Nothing to compare with"
        return f"{opening}: {code(change.name)} is {_formatter(change)(change.after)}"
    opening, cause = _opening(change), _cause(comparison, change)
    if not comparison.paired and comparison.accepts_new_test_data:
        opening, cause = "Different test data (accepted)", ""
    elif not comparison.paired:
        opening = f"Different test data ({opening.lower()})".removesuffix(" (not paired)")
    doubt = f", but {base.name} is stale" if base.fault else ""
    return f"{opening}{accepted}: {_movement(change)}{FAILURES[failure]}{doubt}{cause}"


def _opening(change: Change) -> str:
    if change.verdict != "possible loss":
        return change.verdict.capitalize()
    if not change.gain or change.gain.reach is None:
        return "Cannot rule out a loss of any size"
    return f"Cannot rule out a loss of {figure(change.gain.reach - change.gain.value, digits=2)}"


def _movement(change: Change) -> str:
    before, after = map(_formatter(change), (change.before, change.after))
    movement = f"stayed at {after}" if before == after else f"went from {before} to {after}"
    return f"{code(change.name)} {movement}"


def _cause(comparison: Comparison, change: Change) -> str:
    """End the heading with what may be behind the difference, or with what would settle it."""
    if not change.gain:
        return ""
    if change.verdict in ("better", "worse"):
        return "" if comparison.allows_for_seeds else ", by the change or by the seed"
    is_luck = comparison.only_luck_differs and change.gain.value
    luck = ", by the luck of training alone" if is_luck else ""
    if change.verdict == "no clear change":
        return luck
    if change.gain.is_clear and not comparison.allows_for_seeds and not is_luck:
        return "; `stagewise seeds 5` would tell whether the seed explains it"
    if comparison.missed_the_folds or (comparison.after and _fold_count(comparison.after) >= 5):
        return f"{luck}; more seeds or more data would tell"
    return f"{luck}; `folds: [0, 1, 2, 3, 4]` on both sides would tell"


def _fold_count(results: Results) -> int:
    return len(set(results.counts.get(FOLD_COLUMN, ())))


# The first lines


def _warnings(comparison: Comparison) -> Iterator[str]:
    """Say what the heading leaves out, and a reader must not miss."""
    base, head = comparison.base, comparison.head
    for side in (head, base):
        if side is base and side.fault and side.fault.kind == "missing":
            yield f"{side.name} has no metrics yet, so there is nothing to compare with."
        elif side.fault:
            yield f"**The metrics of {side.name} are {side.fault.kind}.** {side.fault.cause}"
        if side.results and (option := side.results.others.get("debug")):
            yield f"{side.name} is a debugging run ({code(option)}), not a full training."
    for name, cause in head.frozen.items():
        yield (
            f"**{code(name)} is frozen, so the change to {cause} has not been run.** The metrics "
            "and parameters here are those of its last run."
        )
    yield from (remark for remark in comparison.remarks if remark.startswith("**"))
    if head.results:
        share = head.results.others.get(f"{TWINS}test")
        by_chance = head.results.others.get(f"{TWINS}by_chance")
        if share and isinstance(share, float | int) and not by_chance:
            yield f"**{percent(share)} of the test samples have a twin in train**, which flatters."
    if comparison.before and comparison.after:
        yield from _doubts(comparison, comparison.before, comparison.after)
    if not comparison.passes and not head.fault:
        yield "**The check fails.** A loss that is meant takes the flag or the label `accept-loss`."


def _doubts(comparison: Comparison, before: Results, after: Results) -> Iterator[str]:
    told = comparison.failures[0][0] if comparison.failures else comparison.changes[0]
    others = [change for change in _telling(comparison) if change is not told]
    if worse := [code(change.name) for change in others if change in comparison.worse]:
        also = "Also clearly" if told.verdict == "worse" else "Clearly"
        yield f"**{also} worse:** {listed(worse, MOST_NAMES)}."
    if before.main not in after.metrics:
        yield f"**{code(before.main)} was the main metric and is gone**, so it cannot be judged."
    if after.tolerance > before.tolerance:
        shares = " to ".join(percent(side.tolerance) for side in (before, after))
        yield f"**The tolerance was raised** from {shares}."
    keys = set(differing(comparison.base.params, comparison.head.params))
    keys -= {"evaluate.examples", "evaluate.tolerance"}
    if not comparison.paired and comparison.accepts_new_test_data:
        yield "**The test data differ**, and that is accepted, so no loss fails the check."
    elif not comparison.paired:
        yield (
            "**The test data differ.** If that is meant, accept it with `--accept-new-test-data`, "
            "or the label `new-test-data` on a pull request."
        )
    elif any(key.startswith("evaluate.") for key in keys):
        yield "**The scoring changed**, so a difference need not come from the model."


def _what_changed(comparison: Comparison) -> Iterator[str]:
    """Name every change, and the network's first. Only keys that one side lacks are counted."""
    base, head = comparison.base, comparison.head
    if not base.results or not head.results:
        return
    keys = sorted(differing(base.params, head.params), key=lambda key: key[:6] != "model.")
    if len(keys) > MOST_VALUES:
        shown = [key for key in keys if key in base.params and key in head.params]
    else:
        shown = keys
    items = [_parameter(comparison, key) for key in shown[:MOST_VALUES]]
    items += map(code, shown[MOST_VALUES:])
    if one_sided := len(keys) - len(shown):
        sections = {key.partition(".")[0]: None for key in keys if key not in shown}
        keys_in = f"{counted(one_sided, 'key')} in {', '.join(map(code, sections))}"
        items.append(f"{keys_in} that only one side has")

    paths = [Path(path) for path in differing(base.inputs, head.inputs)]
    own = [path for path in paths if path.parent != FINGERPRINTS]
    named = [side.params.get(key) for key in shown for side in (base, head)]
    items += [code(path.as_posix()) for path in own if path.as_posix() not in named]
    if stages := [code(path.stem) for path in paths if path not in own]:
        items.append(f"the library, packages or imported code of {', '.join(stages)}")
    yield f"**Changed:** {', '.join(items) or 'no parameter, code or data'}."


def _standing(comparison: Comparison) -> Iterator[str]:
    after, own = comparison.after, comparison.head.results
    if not after or not own:
        return
    if line := after.against_rival(code):
        yield f"**Rival:** {line}."
    if not comparison.useless and (line := after.short_of_baseline(code)):
        yield f"**Baseline:** {line}."
    if comparison.by_folds:
        change, folds = comparison.without_folds().changes[0], _fold_count(after)
        figures = f"it has {_formatter(change)(change.after)}"
        figures = _movement(change) if comparison.base.results else figures
        alarm = ", **which is clearly worse**" if change.verdict == "worse" else ""
        yield f"**Judged by {folds} folds.** On the model's own test, {figures}{alarm}."
    elif comparison.missed_the_folds:
        yield "The change did not reach the folds, so this goes by the model's own test."
    elif comparison.head.pooled or comparison.base.pooled:
        yield "Only one side has folds, so this goes by the model's own test."


# The tables


def _metrics(comparison: Comparison, changes: Iterable[Change]) -> str:
    base, head = comparison.base, comparison.head
    heading = "95% interval" if comparison.paired else "unpaired 95% interval"
    rows = [["metric", base.name, head.name, "difference", heading, "verdict"]]
    for change in changes:
        shown, before, after = _formatter(change), change.before, change.after
        difference = interval = ""
        if before is not None and after is not None:
            difference = shown(after - before, "+")
            if change.gain and (reach := change.gain.reach) is not None:
                interval = " to ".join(shown(after - before + end, "+") for end in (-reach, reach))
        said = IN_A_ROW.get(change.verdict, change.verdict)
        rows.append([code(change.name), shown(before), shown(after), difference, interval, said])
    columns = [0, 2] if not base.results else range(6)
    return table([[row[column] for column in columns] for row in rows], right=range(1, 5))


def _telling(comparison: Comparison) -> list[Change]:
    """Leave out the baselines and rivals that did not move, and a second name of one metric."""
    before, after = comparison.before, comparison.after
    kept: dict[object, Change] = {}
    for change in comparison.changes:
        is_still = change.before == change.after
        if after and is_still and kept and not after.is_the_models(change.name):
            continue
        definitions = repr([side and side.metrics.get(change.name) for side in (before, after)])
        kept.setdefault(definitions, change)
    return list(kept.values())


def _first_rows(comparison: Comparison) -> Sequence[Change]:
    """Choose the main metric, what fails the check, and then what moved, clear losses first."""
    main, *others = _telling(comparison)
    failing = [change for change, _ in comparison.failures]
    after = comparison.after
    clear = [change for change in others if after and after.is_the_models(change.name)]
    clear = [change for change in clear if change.verdict in ("better", *FAILING)]
    clear.sort(key=lambda change: change.verdict != "worse")
    rows = dict.fromkeys([main, *failing, *clear])
    return list(rows)[:FIRST_ROWS]


def _formatter(change: Change) -> Callable[..., str]:
    """Make the formatter of a row's numbers, to four digits of its larger value."""
    size = max(abs(change.before or 0), abs(change.after or 0)) or 1
    places = 3 - math.floor(math.log10(size))
    style = f".{max(places, 0)}f" if -4 <= places <= 7 else ".3e"
    return lambda value, sign="": "none" if value is None else f"{value:{sign}z{style}}"


# What is folded away


def _small_print(comparison: Comparison) -> Iterator[str]:
    base, head = comparison.base, comparison.head
    if (hidden := len(_telling(comparison)) - MOST_ROWS) > 0:
        yield f"`dvc metrics diff` shows {counted(hidden, 'more metric')}."
    yield from (remark for remark in comparison.remarks if not remark.startswith("**"))
    if base.results and comparison.before and comparison.after:
        if (main := comparison.before.main) != base.results.main:
            yield (
                f"What {base.name} calls {code(base.results.main)} is {code(main)} in {head.name}. "
                "The table has the new names, and so compares like with like."
            )
        if len(keys := differing(base.params, head.params)) > MOST_VALUES:
            yield f"Parameters changed: {', '.join(_parameter(comparison, key) for key in keys)}."
        stages = {name.partition("@")[0]: None for name in differing(head.outputs, base.outputs)}
        yield f"Stages whose results changed: {', '.join(map(code, stages)) or 'none'}."
        yield _method(comparison, comparison.before, comparison.after)
    before, after = _unjudged(base.results), _unjudged(head.results)
    moved = [name for name in after if before.get(name, after[name]) != after[name]]
    if pairs := [f"{code(name)} {before[name]} → {after[name]}" for name in moved]:
        yield f"Not judged: {listed(pairs, MOST_NAMES)}."


def _method(comparison: Comparison, before: Results, after: Results) -> str:
    units = counted(after.unit_count, "unit")
    units = f"{units if comparison.paired else f'{before.unit_count} and {units}'} of test data"
    tolerance = f"A loss of up to {percent(after.tolerance)} is tolerated (`evaluate.tolerance`)."
    if comparison.same_model and all(each.before == each.after for each in comparison.changes):
        return f"Both sides have the same model. {tolerance}"
    if not any(change.gain and change.gain.reach for change in comparison.changes):
        return f"There are {units}, and an interval needs {FEWEST_UNITS}. {tolerance}"
    kind = "a paired" if comparison.paired else "an unpaired, and so wider,"
    alike = ", of which neighbours may be alike" if POSITION in after.counts else ""
    method = f"The interval is {kind} jackknife over {units}{alike}."
    return f"{tolerance} {method} It covers the choice of test data{_seeds(comparison)}."


def _seeds(comparison: Comparison) -> str:
    if comparison.same_model:
        return "; both sides have the same weights"
    if comparison.by_folds:
        return ", and the variance between the folds' trainings"
    if not comparison.spreads:
        return ", not the variance between seeds: `stagewise seeds 5` measures that"
    spread = comparison.spreads[-1]
    base, head = (
        [
            key
            for key in differing(masked(spread.params), masked(side.params))
            if key not in NO_SETTINGS
        ]
        for side in (comparison.base, comparison.head)
    )
    since = min(base, head, key=len)
    age = f" with another {listed(map(code, since))}" if since else ""
    return f", and the variance between seeds, as measured over {len(spread.seeds)} seeds{age}"


def _unjudged(results: Results | None) -> dict[str, str]:
    if not results:
        return {}
    costs = {f"train.{key}": results.training.get(key) for key in TRAINING_COSTS}
    values = {**costs, **results.others}
    clutter = "seconds", "samples_per_second"
    return {
        name: f"{value:.10g}"
        for name, value in values.items()
        if isinstance(value, int | float)
        and not (name in clutter or name.startswith(TWINS) or name.endswith(".support"))
    }


def _parameter(comparison: Comparison, key: str) -> str:
    def value(params: Mapping[str, Any]) -> str:
        absent = "none" if key == "folds" else "unset"
        return code(masked(params[key], key)) if key in params else absent

    return f"{code(key)} {value(comparison.base.params)} → {value(comparison.head.params)}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
