"""Groups of runs that differ only in their seed: the same parameters, code and data."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, listed, note
from stagewise.core.dvc_yaml import LOCK, differing, overlap
from stagewise.pipeline.programs import ask_git, git
from stagewise.report.markup import code
from stagewise.report.results import NO_SETTINGS, Results, Side, Spread, read_side
from stagewise.report.revision import (
    HERE,
    Corrupt,
    Revision,
    committed,
    experiments,
    unfinished_experiments,
    versions,
    working_tree,
)
from stagewise.report.staleness import Pipeline, leading_to, read_pipeline

FEWEST_SEEDS = 3  # whose variance is worth taking unasked
GLOB = re.compile(r"[*?[]")  # git allows none of these in a name
PLAIN_ENTRY = re.compile(r"""(\w+): ['"]?([\w.+/-]+)['"]?\r?$""", re.MULTILINE)


@dataclass(frozen=True)
class Setting:
    """All that decides a run's results, but for its seed."""

    params: Mapping[str, Any]
    code: Mapping[str, object]  # hashes by path, and the stages' commands
    data: Mapping[str, object]  # hashes by path

    def differences(self, other: "Setting") -> list[str]:
        pairs = (self.params, other.params), (self.code, other.code), (self.data, other.data)
        return [name for ours, theirs in pairs for name in differing(ours, theirs)]


@dataclass
class Group:
    setting: Setting
    runs: list[Side] = field(default_factory=list)

    def add(self, side: Side) -> bool:
        """Take a run of this setting, unless it repeats another's seed or weights."""
        for run in self.runs:
            if seed_of(run) == seed_of(side) or (_weights(run) and _weights(run) == _weights(side)):
                return False
        self.runs.append(side)
        return True


def other_seeds(side: Side) -> list[Side]:
    """Find the other runs of this side's group, among HEAD and the experiments of any commit."""
    if unsound(side):
        return []
    group = Group(setting_of(side), [side])
    add_other_seeds([group])
    return group.runs[1:]


def named_group(name: str) -> list[Side] | None:
    """Read the runs that a list `a,b,c` or a glob `rate-*` names. One revision gives None."""
    if not _names_several(name):
        return None
    sides = [read_side(revision) for revision in named_revisions(name)]
    for side in sides:
        if cause := unsound(side):
            raise UserError(f"{name}: {side.revision.name} cannot count, as it is {cause}")
    group = Group(setting_of(sides[0]))
    for side in sides:
        if names := group.setting.differences(setting_of(side)):
            raise UserError(
                f"{name}: {sides[0].revision.name} and {side.revision.name} differ in "
                f"{listed(names)}, and the runs of one side may differ only in seed; "
                "`stagewise compare` lists the groups"
            )
        group.add(side)
    for experiment, state in unfinished_in([name]).items():
        note(f"{name}: {experiment} is left out, as it {state}")
    return group.runs


def seed_of(side: Side) -> Any:
    return side.params.get("seed")


def _weights(side: Side) -> object:
    return side.results and side.results.weights


def spread_of(runs: Sequence[Side]) -> Spread:
    """Gather each metric's values over the sound runs of one group."""
    runs = sorted(runs, key=lambda run: str(seed_of(run)).rjust(10))
    tests = [run.results for run in runs if run.results]
    values = {}
    for name in tests[0].metrics:
        measured = [test.value(name) for test in tests]
        rounded = [float(f"{value:.6g}") for value in measured if value is not None]
        if len(rounded) > 1:
            values[name] = rounded
    settings = {key: value for key, value in runs[0].params.items() if key != "seed"}
    return Spread([seed_of(run) for run in runs], values, settings)


def side_named(name: str | None, with_data: bool) -> Side:
    """Read a side of a report: one run, or the mean of a group. None is the working tree.

    One run takes its variance from the other seeds that were run, unless its record has more.
    """
    if name and (runs := named_group(name)):
        return _averaged(name, runs) if runs[1:] else runs[0]
    side = read_side(committed(name) if name else working_tree(), with_data)
    runs = [side, *other_seeds(side)]
    if len(runs) >= max(FEWEST_SEEDS, len(side.spread.seeds) + 1 if side.spread else 0):
        return replace(side, spread=spread_of(runs))
    return side


def _averaged(name: str, runs: Sequence[Side]) -> Side:
    def together(tests: Sequence[Results | None]) -> Results | None:
        known = [test for test in tests if test]
        if len(known) < len(tests) or not all(map(known[0].same_test_data, known)):
            return None
        weights = sorted(digest for test in known for digest in test.weights)
        return replace(known[0], replicates=known, weights=weights)

    if not (results := together([run.results for run in runs])):
        raise UserError(f"{name}: these runs have different test data, as the seed moves it")
    return replace(
        runs[0],
        revision=replace(runs[0].revision, name=name),
        params={**runs[0].params, "seed": [seed_of(run) for run in runs]},
        results=results,
        pooled=together([run.pooled for run in runs]),
        spread=spread_of(runs),
    )


def unsound(side: Side) -> str | None:
    """Say what keeps a run from counting, in Markdown that follows "it is"."""
    if side.fault:
        kind = "without metrics" if side.fault.kind == "missing" else side.fault.kind
        return f"{kind}. {side.fault.cause}"
    if side.results and (option := side.results.others.get("debug")):
        return f"a debugging run ({code(option)})."
    return None


def from_training_on(pipeline: Pipeline) -> list[str]:
    """List the stages that read `seed`, and those that follow from them."""
    stages = pipeline.declared
    seeded = {name for name, stage in stages.items() if "seed" in stage.params}
    return [
        name
        for name, stage in stages.items()
        if any(seeded & leading_to(out, stages) for out in stage.outs)
    ]


def setting_of(side: Side) -> Setting:
    """Describe a sound run. A stage before training counts by its parameters and what it made."""
    pipeline = read_pipeline(side.revision)
    seeded, own = from_training_on(pipeline), pipeline.without_folds
    stages = {name: stage for name, stage in own.items() if name in seeded or not seeded}
    made = [out for stage in stages.values() for out in stage.outs]
    sources: dict[str, object] = {}
    data: dict[str, object] = {}
    for name, stage in stages.items():
        command = re.sub(rf"(seed\W+){re.escape(str(seed_of(side)))}\b", r"\1", str(stage.command))
        sources[f"the command of {name}"] = command
        for path, hashed in stage.deps.items():
            if not any(overlap(path, out) for out in made):
                hashes = sources if _is_code(path, side.revision) else data
                key = path.as_posix()
                if hashes.get(key, hashed.md5) != hashed.md5:  # a frozen stage read another version
                    key = f"{key} of {name}"
                hashes[key] = hashed.md5
    params = {key: value for key, value in side.params.items() if key not in NO_SETTINGS}
    return Setting(params, sources, data)


def _is_code(path: Path, revision: Revision) -> bool:
    files = path, *revision.below(path)
    return path.is_relative_to("fingerprints") or any(file.suffix == ".py" for file in files)


def grouped(sides: Iterable[Side]) -> tuple[list[Group], list[Side]]:
    """Sort sound runs into groups, and list those that only repeat an earlier one."""
    groups: list[Group] = []
    repeats = []
    for side in sides:
        setting = setting_of(side)
        group = next((group for group in groups if not group.setting.differences(setting)), None)
        if not group:
            groups.append(Group(setting, [side]))
        elif not group.add(side):
            repeats.append(side)
    return groups, repeats


def add_other_seeds(groups: Sequence[Group]) -> None:
    """Give each group the runs of its setting that git has, and that it lacks."""
    names = {git(HERE, "rev-parse", "HEAD"): "HEAD"}
    for experiment in experiments():
        names.setdefault(experiment.commit, experiment.label)
    for group in groups:
        for run in group.runs:
            names.pop(run.revision.commit or "", None)
    marks = [_marks(group) for group in groups]
    for commit, lock in versions(LOCK, names):
        entries = _plain_entries(lock)
        likely = [group for group, needed in zip(groups, marks, strict=True) if needed <= entries]
        with suppress(Corrupt, UserError):  # such as the metrics of a later release
            if likely and not unsound(side := read_side(committed(commit, names[commit]))):
                setting = setting_of(side)
                for group in likely:
                    if not group.setting.differences(setting):
                        group.add(side)


def _marks(group: Group) -> set[tuple[str, object]]:
    """Choose entries that the dvc.lock of any run of this group must have."""
    setting = group.setting
    entries = [("md5", md5) for md5 in (*setting.code.values(), *setting.data.values())]
    entries += [(key.rpartition(".")[2], value) for key, value in setting.params.items()]
    marks = {(key, _plain(str(value))) for key, value in entries}
    return marks & _plain_entries(group.runs[0].revision.read(LOCK))


def _plain_entries(lock: bytes) -> set[tuple[str, object]]:
    """Scan for the lines `key: value`, which is a hundred times as quick as parsing YAML."""
    lines = PLAIN_ENTRY.findall(lock.decode(errors="replace"))
    return {(key, _plain(value)) for key, value in lines}


def _plain(text: str) -> object:
    try:
        return float(text)
    except ValueError:
        return text.lower()


def _names_several(name: str) -> bool:
    if "," not in name and not GLOB.search(name):
        return False
    is_revision = ask_git(HERE, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
    return not is_revision and all(name != experiment.name for experiment in experiments())


def named_revisions(name: str) -> Iterator[Revision]:
    """Resolve a revision, a glob of experiments' names, or a list of those with commas."""
    if not _names_several(name):
        yield committed(name)
        return
    for part in map(str.strip, name.split(",")):
        if not part:
            raise UserError(f"{name}: has a comma without a name beside it")
        if not GLOB.search(part):
            yield committed(part)
            continue
        matches = [each for each in experiments() if fnmatchcase(each.name, part)]
        if not matches:
            raise UserError(f"{part}: no finished experiment has such a name; see `dvc exp show`")
        # As with a single name, an experiment of HEAD hides older ones that have its name.
        current = {each.name for each in matches if each.is_current}
        for each in matches:
            if each.is_current or each.name not in current:
                yield committed(each.commit, each.label)


def unfinished_in(names: Sequence[str]) -> dict[str, str]:
    """List the queued and failed experiments that these globs match, or without any, HEAD's."""
    globs = [part.strip() for name in names for part in name.split(",") if GLOB.search(part)]
    head, found = git(HERE, "rev-parse", "HEAD"), {}
    finished = {(each.start, each.name) for each in experiments()}
    for start, name, state in unfinished_experiments():
        is_meant = any(fnmatchcase(name, glob) for glob in globs) if names else start == head
        if is_meant and (start, name) not in finished:
            found[name] = state
    return found
