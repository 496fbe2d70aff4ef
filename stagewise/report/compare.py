"""`stagewise compare`: rank settings on validation, each by the mean of its seeds."""

import math
import re
import shlex
import statistics
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy import stats

from stagewise.core.console import Question, UserError, counted, listed, say
from stagewise.core.dvc_yaml import differing
from stagewise.core.metric_files import TRAINING
from stagewise.core.redaction import masked
from stagewise.core.spec import TaskSpec, stock_spec
from stagewise.evaluation.intervals import LEVEL
from stagewise.io.figures import chart
from stagewise.pipeline.programs import git
from stagewise.report.groups import (
    Group,
    add_other_seeds,
    grouped,
    named_revisions,
    seed_of,
    unfinished_in,
    unsound,
)
from stagewise.report.markup import code, table
from stagewise.report.results import Results, Side, read_side
from stagewise.report.revision import HERE, committed, experiments, require_project, working_tree
from stagewise.report.staleness import read_pipeline

LOSS = "valid_loss"
LOSS_PARAMETER = re.compile("loss|smoothing|criterion")
VALIDATION_PARAMETERS = "task", "train.trainer_kwargs.limit_val_batches"  # of any task
MOST_DRAWN, LABEL_WIDTH, LABEL_LINES = 50, 48, 3  # in the picture
WIDE_RANGE = 30  # the ratio of scores beyond which the picture's axis is logarithmic


@dataclass(frozen=True)
class Metric:
    name: str
    maximise: bool

    def __str__(self) -> str:
        return f"{'higher' if self.maximise else 'lower'} is better"


@dataclass(frozen=True)
class Scored:
    group: Group
    values: Sequence[float]  # of the validation metric, by run

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


@dataclass(frozen=True)
class Ranking:
    """Groups whose validation scores measure the same thing, the best first."""

    rows: Sequence[Scored]
    deviation: float  # between seeds, pooled over the groups
    freedom: int  # its degrees of freedom, of which there are none with one seed each
    tied: Sequence[bool]  # by row, whether it cannot be told from the best


def rank(rows: Sequence[Scored], metric: Metric) -> Ranking:
    """Order groups by their means, and hold each against the best by the Tukey–Kramer test.

    That test allows for all pairs, as it must when the scores themselves have picked the best.
    """
    rows = sorted(rows, key=lambda row: -row.mean if metric.maximise else row.mean)
    # Settings that differ only after training have the same scores, which are no more evidence.
    samples = {tuple(sorted(row.values)) for row in rows if len(row.values) > 1}
    freedom = sum(len(values) - 1 for values in samples)
    if not freedom:
        return Ranking(rows, math.nan, 0, [True] * len(rows))
    squares = sum(statistics.variance(values) * (len(values) - 1) for values in samples)
    deviation = math.sqrt(squares / freedom)
    critical = stats.studentized_range.ppf(LEVEL, max(len(rows), 2), freedom)
    best, tied = rows[0], []
    for row in rows:
        error = deviation * math.sqrt((1 / len(best.values) + 1 / len(row.values)) / 2)
        tied.append(bool(abs(row.mean - best.mean) <= critical * error))
    return Ranking(rows, deviation, freedom, tied)


def compare(
    names: Sequence[str], metric_name: str | None, all_tests: bool, together: bool, plot: Path
) -> None:
    require_project()
    groups, left_out = _gather(names)
    if not groups:
        causes = "".join(f"\n  {line}" for line in left_out)
        raise UserError(f"there is no finished run to compare{causes}")
    metric = _choose_metric(groups, metric_name)
    scored = []
    for group in groups:
        values = [_results(run).training.get(metric.name) for run in group.runs]
        numbers = [it for it in values if isinstance(it, int | float) and math.isfinite(it)]
        if len(numbers) == len(values):
            scored.append(Scored(group, numbers))
        else:  # to drop only the seeds that diverged would flatter the others
            left_out.append(f"The setting of {_runs(group)} lacks a {code(metric.name)}.")
    if not scored:
        raise UserError(f"every setting has a run without a {metric.name}; pass another --metric")

    sets = [scored] if together else _comparable_sets(scored, metric)
    rankings = [rank(rows, metric) for rows in sets]
    columns = _differences([row.group for ranking in rankings for row in ranking.rows])
    # With nothing to rank it against, a setting has not been chosen.
    chosen = rankings[0].rows[0].group if len(sets[0]) > 1 or len(sets) == 1 else None

    paragraphs = [
        f"Ranked by the mean {code(metric.name)} of each setting's seeds; {metric}.",
        _table(rankings, columns, metric, chosen, all_tests),
        *_explanations(rankings, metric),
    ]
    if left_out:
        paragraphs.append("Left out:\n\n" + "\n".join(f"- {line}" for line in left_out))
    if all_tests:
        paragraphs.append("Do not choose by the test: the winner's score would be too optimistic.")
    if chosen and len(sets[0]) > 1:
        command = _report_command(rankings[0])
        paragraphs.append(f"To see whether the test confirms the best:\n\n    {command}")
    _draw(rankings[0], columns, metric, plot)
    say(f"compare: {counted(len(scored), 'setting')} → {plot}")
    sys.stdout.buffer.write(("\n\n".join(paragraphs) + "\n").encode())
    sys.stdout.flush()


def _gather(names: Sequence[str]) -> tuple[list[Group], list[str]]:
    """Group the named runs with their other seeds, and say in Markdown which do not count."""
    revisions = [revision for name in names for revision in named_revisions(name)]
    if not names:
        current = [committed(each.commit, each.label) for each in experiments() if each.is_current]
        revisions = [committed("HEAD"), *current, working_tree()]
    sound, left_out, seen = [], [], set()
    for revision in revisions:
        if revision.commit in seen:
            continue
        seen.add(revision.commit)
        try:
            cause = unsound(side := read_side(revision))
        except UserError as error:  # such as the metrics of a later release
            cause = f"unreadable: {code(str(error))}"
        if cause:
            left_out.append(f"{code(revision.name)} is {cause}")
        else:
            sound.append(side)
    groups, repeats = grouped(sound)
    add_other_seeds(groups)
    for side in repeats:
        if side.revision.commit:
            left_out.append(f"{side.name} repeats the seed or the weights of another run.")
    left_out += [f"{code(name)} {state}." for name, state in unfinished_in(names).items()]
    return groups, left_out


def _results(run: Side) -> Results:
    assert run.results  # as it is in a group
    return run.results


def _spec(group: Group) -> TaskSpec:
    return stock_spec(str(group.setting.params.get("task")))


def _choose_metric(groups: Sequence[Group], given: str | None) -> Metric:
    """Prefer the main metric's twin on validation, then the task's own, then what ranks epochs."""
    known: dict[str, Group] = {}
    for group in groups:
        for name in _results(group.runs[0]).training:
            if name.startswith("valid"):
                known.setdefault(name, group)
    if not known:
        raise UserError(f"{TRAINING}: no run has a metric of validation there, such as {LOSS}")
    first = next(iter(known.values()))
    main = _results(first.runs[0]).main
    preferred = [f"valid_{main}", f"valid_{main.replace('.', '_')}", *_spec(first).headline[:1]]
    preferred += [str(first.setting.params.get("train.checkpoints")), LOSS, *known]
    name, _, mode = (given or next(name for name in preferred if name in known)).partition(":")
    if name not in known or mode not in ("", "min", "max"):
        raise UserError(
            f"--metric {given}: choose a metric of validation, from {', '.join(known)}; "
            "it may end in :min or :max"
        )
    if not (mode := mode or _direction(name, known[name])):
        answers = {
            "if lower is": f"pass --metric {name}:min",
            "if higher is": f"pass --metric {name}:max",
        }
        raise Question(f"{name}: nothing says which way is better", answers)
    return Metric(name, mode == "max")


def _direction(name: str, group: Group) -> str:
    """Take min or max from the test's metric of the same name, or from the trainer's settings."""
    params, metrics = group.setting.params, _results(group.runs[0]).metrics
    if name == LOSS:
        return "min"
    for test_name, reducer in metrics.items():
        spellings = test_name, test_name.replace(".", "_"), test_name.rpartition(".")[2]
        if name.removeprefix("valid_") in spellings:
            return "max" if reducer.better == "higher" else "min"
    for key in ("train.checkpoints", "train.early_stopping"):
        if params.get(key) == name and params.get(f"{key}_mode") in ("min", "max"):
            return params[f"{key}_mode"]
    return ""


def _comparable_sets(rows: Sequence[Scored], metric: Metric) -> list[list[Scored]]:
    """Separate the groups whose scores may measure different things, the largest set first."""
    sets: list[list[Scored]] = []
    for row in rows:
        for members in sets:
            if not _obstacles(members[0].group, row.group, metric):
                members.append(row)
                break
        else:
            sets.append([row])
    return sorted(sets, key=len, reverse=True)


def _obstacles(one: Group, other: Group, metric: Metric) -> list[str]:
    """Name, in Markdown, each difference that may change the validation data or the metric."""
    names = []
    for key in differing(one.setting.params, other.setting.params):
        defines_loss = metric.name == LOSS and LOSS_PARAMETER.search(key)
        if key in (*VALIDATION_PARAMETERS, *_spec(one).validation_parameters) or defines_loss:
            names.append(key)
    paths = differing(one.setting.data, other.setting.data)
    if metric.name == LOSS:  # which is whatever the code says
        paths += differing(one.setting.code, other.setting.code)
    if paths:
        stages = read_pipeline(one.runs[0].revision).locked.values()
        read = {dep.as_posix() for stage in stages if TRAINING in stage.outs for dep in stage.deps}
        starts = {Path(str(it.setting.params.get("train.init_from"))) for it in (one, other)}
        names += [path for path in paths if path in read and Path(path) not in starts]
    # Data that a task's code makes up, or reads by itself, shows only in the test.
    if not names and not _results(one.runs[0]).same_test_data(_results(other.runs[0])):
        return ["the test data"]
    return list(map(code, names))


@dataclass(frozen=True)
class Column:
    """A parameter, the code or the data, where groups differ in it."""

    name: str
    values: Mapping[int, object]  # by the id of each group that has one, masked
    is_parameter: bool = True


def _differences(groups: Sequence[Group]) -> list[Column]:
    first, columns = groups[0].setting, []
    keys = [key for group in groups for key in differing(first.params, group.setting.params)]
    for key in dict.fromkeys(keys):
        having = [group for group in groups if key in group.setting.params]
        values = {id(group): masked(group.setting.params[key], key) for group in having}
        columns.append(Column(key, values))
    for part in ("code", "data"):
        versions: list[Any] = []
        numbers = {}
        for group in groups:
            if (version := getattr(group.setting, part)) not in versions:
                versions.append(version)
            numbers[id(group)] = f"v{versions.index(version) + 1}"
        if len(versions) > 1:
            columns.append(Column(part, numbers, is_parameter=False))
    return columns


def _table(
    rankings: Sequence[Ranking],
    columns: Sequence[Column],
    metric: Metric,
    chosen: Group | None,
    all_tests: bool,
) -> str:
    main = _results(rankings[0].rows[0].group.runs[0]).main
    names = [code(column.name) if column.is_parameter else column.name for column in columns]
    measures = ["seeds", code(metric.name), "spread", f"test {code(main)}"]
    rows = [["set", "rank", *names, *measures, "runs"]]
    for number, ranking in enumerate(rankings, 1):
        for place, row in enumerate(ranking.rows):
            group = row.group
            mark = " ≈" if place and ranking.freedom and ranking.tied[place] else ""
            cells = [str(number), f"{place + 1}{mark}"]
            for column in columns:
                show = code if column.is_parameter else str
                cells.append(show(column.values[id(group)]) if id(group) in column.values else "")
            spread = f"± {statistics.stdev(row.values):.2g}" if len(row.values) > 1 else ""
            test = _test_mean(group, main) if all_tests or group is chosen else ""
            cells += [str(len(row.values)), f"{row.mean:#.4g}", spread, test, _runs(group)]
            rows.append(cells)
    if len(rankings) == 1:
        rows = [cells[1:] for cells in rows]
    last = len(rows[0]) - 1
    return table(rows, right=range(last - len(measures), last))


def _test_mean(group: Group, main: str) -> str:
    values = [_results(run).value(main) for run in group.runs]
    numbers = [value for value in values if value is not None]
    return f"{statistics.fmean(numbers):#.4g}" if len(numbers) == len(values) else "none"


def _runs(group: Group) -> str:
    return listed(run.name for run in group.runs)


def _explanations(rankings: Sequence[Ranking], metric: Metric) -> Iterator[str]:
    first = rankings[0]
    best = first.rows[0].group
    if len(first.rows) > 1 and first.freedom:
        close = sum(first.tied[1:])
        verdict = f"{counted(close, 'setting')} (≈) cannot be told from the best"
        verdict = verdict if close else "The best leads by more than the seeds explain"
        yield (
            f"{verdict}, by Tukey's test "
            f"at {LEVEL:.0%}. The spread is the standard deviation between seeds; pooled, it is "
            f"{first.deviation:.2g}, with {counted(first.freedom, 'degree')} of freedom. "
            "That holds for this validation data; if that is small, other data may differ."
        )
    elif len(first.rows) > 1:
        yield (
            "With one seed each, it cannot tell a better setting from a lucky one. To find out, "
            "queue the same settings with `-S seed=1,2`, or run `stagewise seeds 2` for the "
            "working tree's, and compare again."
        )
    elif len(rankings) == 1:
        yield "There is only one setting. Try others with `dvc exp run -S KEY=VALUE`."

    groups = [row.group for ranking in rankings for row in ranking.rows]
    for part in ("code", "data"):
        ours, paths = getattr(best.setting, part), []
        for group in groups:
            paths += differing(ours, getattr(group.setting, part))
        if paths:
            yield f"The {part} differs in {listed(map(code, dict.fromkeys(paths)))}."
    causes = []
    for ranking in rankings[1:]:
        causes += _obstacles(best, ranking.rows[0].group, metric)
    if len(rankings) > 1:
        yield (
            f"The sets are ranked apart, and the picture has the first. They differ in "
            f"{listed(dict.fromkeys(causes))}, so their validation data or the meaning of "
            f"{code(metric.name)} may differ too. If neither does, pass `--together`."
        )


def _report_command(ranking: Ranking) -> str:
    """Set the best against what is committed, or if that is the best or absent, the second."""
    best, *others = (row.group for row in ranking.rows)
    head = git(HERE, "rev-parse", "HEAD")
    usable = [group for group in others if _commits(group)]
    present = [group for group in usable if any(run.revision.commit == head for run in group.runs)]
    base = _commits((present or usable)[0]) if usable else "HEAD"
    is_uncommitted = any(not run.revision.commit for run in best.runs)
    flags = ["--base", base] if is_uncommitted else ["--base", base, "--head", _commits(best)]
    return shlex.join(["stagewise", "report", *flags])


def _commits(group: Group) -> str:
    runs = sorted(group.runs, key=lambda run: str(seed_of(run)))
    return ",".join(run.revision.name for run in runs if run.revision.commit)


def _draw(ranking: Ranking, columns: Sequence[Column], metric: Metric, path: Path) -> None:
    """Draw each seed's score, and each mean with its interval from the pooled variance."""
    rows = ranking.rows[:MOST_DRAWN]
    labels = [_label(place, row.group, columns) for place, row in enumerate(rows, 1)]
    lines = max(label.count("\n") + 1 for label in labels)
    inches = 10, 1.8 + len(labels) * (0.14 + 0.16 * lines)
    quantile = stats.t.ppf((1 + LEVEL) / 2, ranking.freedom)  # NaN without any, and so not drawn
    part = f" (the best {len(rows)} of {len(ranking.rows)})" if rows != ranking.rows else ""
    with chart(path, inches, f"{metric.name}, {metric}{part}") as axes:
        legend = {}
        for place, row in enumerate(rows):
            kind, colour = "behind it", "tab:gray"
            if place == 0:
                kind, colour = "the best", "tab:orange"
            elif ranking.tied[place]:
                kind, colour = "cannot be told from it", "tab:blue"
            reach = quantile * ranking.deviation / math.sqrt(len(row.values))
            axes.plot([row.mean - reach, row.mean + reach], [place, place], color=colour, lw=2)
            (legend[kind],) = axes.plot(row.mean, place, "D", color=colour)
            (dots,) = axes.plot(row.values, [place] * len(row.values), "k.", markersize=4)
        legend["one seed"] = dots
        values = [value for row in rows for value in row.values]
        if 0 < WIDE_RANGE * min(values) < max(values):
            axes.set_xscale("log")
            axes.set_xlim(min(values) / 2, max(values) * 2)
        axes.axvline(rows[0].mean, color="tab:orange", linestyle=":", zorder=0)
        axes.set_yticks(range(len(labels)), labels, parse_math=False, fontsize=9)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        interval = f"the mean of the seeds, and its {LEVEL:.0%} interval"
        axes.set_xlabel(interval if ranking.freedom else "one seed each, so there is no interval")
        axes.figure.legend(legend.values(), legend, loc="outside lower right", ncols=4)


def _label(place: int, group: Group, columns: Sequence[Column]) -> str:
    words = []
    for column in columns:
        if id(group) in column.values:
            words.append(f"{code(column.name)}={code(column.values[id(group)])}".replace("`", ""))
    text = f"{place}. {', '.join(words) or group.runs[0].revision.name}"
    return textwrap.fill(text, LABEL_WIDTH, max_lines=LABEL_LINES, placeholder=" …")
