"""Report on a pull request, and exit 1 if its check fails."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from packaging.requirements import Requirement

from stagewise.core.console import UserError, say, warn
from stagewise.core.dvc_yaml import LOCK, PIPELINE, overlap, stages_around
from stagewise.core.metric_files import METRICS, POOLED
from stagewise.pipeline.pins import (
    CONSTRAINTS,
    REQUIREMENTS,
    WHEEL,
    installed_version,
    make_command,
    parse_requirements,
    read_requirements,
    require_pinned_library,
)
from stagewise.pipeline.programs import ask_git, dvc, git
from stagewise.report.command import enforce, publish
from stagewise.report.comparison import Comparison
from stagewise.report.markdown import render
from stagewise.report.markup import code
from stagewise.report.results import Fault, Side, read_side
from stagewise.report.revision import HERE, committed, require_project, working_tree


def fork_point(branch: str) -> tuple[str, str]:
    """Find where HEAD left the branch, so that what others merged since is not held against it.

    Return that commit, and the ref of the branch's tip.
    """
    remote = "origin" in git(HERE, "remote").split()
    target = f"refs/remotes/origin/{branch}" if remote else branch
    shallow = git(HERE, "rev-parse", "--is-shallow-repository") == "true"
    for depth in ["--depth=50", "--unshallow"] if shallow else ["--no-tags"]:
        if remote:
            git(HERE, "fetch", "--quiet", depth, "origin", f"+refs/heads/{branch}:{target}")
        if commit := ask_git(HERE, "merge-base", "--end-of-options", "HEAD", target):
            return commit, target
    raise UserError(f"{branch}: there is no such branch that shares a commit with HEAD")


def _remarks(branch: str, fork: str, tip: str) -> Iterator[str]:
    """Name the commits, without a code span so that GitHub links them."""
    head = git(HERE, "rev-parse", "HEAD")
    yield f"This compares commit {head[:10]} with {fork[:10]}, where it left {code(branch)}."
    if all(git(HERE, "diff", "--name-only", fork, side, "--", LOCK) for side in (head, tip)):
        command = shlex.join(["stagewise", "merge", tip.removeprefix("refs/remotes/")])
        yield (
            f"**{code(branch)} has run the pipeline since**, so nothing has measured the two "
            f"changes together. {code(command)} does."
        )


@contextmanager
def comparing(branch: str, reproduce: bool) -> Iterator[Comparison]:
    commit, tip = fork_point(branch)
    remarks = list(_remarks(branch, commit, tip))
    base = read_side(committed(commit, branch))
    head = read_side(committed("HEAD", "pull request"), with_data=True)
    if not reproduce:
        yield Comparison(base, head, remarks)
        return
    with reproduced(commit, base) as new_base, reproduced("HEAD", head) as new_head:
        if not new_head:
            fault = Fault("irreproducible", "`make` or `dvc repro` failed; the job's log says why.")
            yield Comparison(base, replace(head, fault=fault), remarks)
        else:
            sides = "Both sides were" if new_base else "Only the pull request was"
            head = replace(new_head, fault=head.fault or new_head.fault)
            remarks.append(f"{sides} reproduced on one machine.")
            yield Comparison(new_base or base, head, remarks)


@contextmanager
def reproduced(commit: str, side: Side) -> Iterator[Side | None]:
    """Run a side on this machine, in a checkout that shares the project's DVC cache."""
    if PIPELINE not in side.revision.files:
        yield None
        return
    say(f"report: reproducing {side.revision.name}")
    with TemporaryDirectory(prefix="stagewise-") as scratch:
        git(HERE, "worktree", "add", "--quiet", "--detach", scratch, commit)
        try:
            project = Path(scratch, git(HERE, "rev-parse", "--show-prefix"))
            yield read_side(working_tree(project, side.revision.name)) if _run(project) else None
        finally:
            git(HERE, "worktree", "remove", "--force", scratch)


def _run(project: Path) -> bool:
    """Run the stages that lead to a checkout's metrics, and tell whether they succeeded."""
    from dvc.repo import Repo

    if not (targets := _stages_writing_metrics(project)):
        return False
    if not (python := sys.executable if pins_are_installed(project) else _make_venv(project)):
        return False
    with Repo() as repo:
        cache, local_config = repo.cache.local_cache_dir, Path(repo.dvc_dir, "config.local")
    if local_config.is_file():
        shutil.copy(local_config, project / os.path.relpath(local_config))
    dvc(project, "cache", "dir", "--local", cache, python=python)
    # This brings what the cache has, such as data from `dvc add`.
    dvc(project, "checkout", "--with-deps", *targets, quiet=True, python=python)
    for path in (METRICS, POOLED):
        (project / path).unlink(missing_ok=True)  # or DVC might keep the committed metrics
    return dvc(project, "repro", *targets, python=python)


def _stages_writing_metrics(project: Path) -> list[str]:
    """Name them, as a dvc.yaml may have other stages, which need what this machine lacks."""
    try:
        stages = stages_around(project)[1]
    except UserError as error:
        warn(str(error))
        return []
    return [
        name
        for name, stage in stages.items()
        if POOLED in stage.outs or any(overlap(METRICS, out) for out in stage.outs)
    ]


def pins_are_installed(project: Path) -> bool:
    """Tell whether the running environment is one that the project's `make` could have built.

    A project that holds the library's source imports that, whichever stagewise is installed.
    """
    if (project / REQUIREMENTS).is_file():
        needed, others = parse_requirements(read_requirements(project))
    elif (project / CONSTRAINTS).is_file():
        needed, others = _constrained_dependencies(project), []
    else:
        return True
    try:
        require_pinned_library(project)
    except UserError:
        return False
    # Nothing tells what a path or an option, such as `-e .`, would install.
    only_packages = all(WHEEL.match(line) for line in others)
    return only_packages and all(map(_is_satisfied, needed))


def _constrained_dependencies(project: Path) -> list[Requirement]:
    """List what stagewise's own repository needs. A constraint binds only what is installed."""
    described = tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))
    dependencies, _ = parse_requirements("\n".join(described["project"]["dependencies"]))
    constraints, _ = parse_requirements((project / CONSTRAINTS).read_text(encoding="utf-8"))
    return dependencies + [pin for pin in constraints if installed_version(pin.name)]


def _is_satisfied(requirement: Requirement) -> bool:
    if requirement.url:
        return requirement.name == "stagewise"  # whose URL has been compared
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _make_venv(project: Path) -> str | None:
    """Have a checkout's own Makefile install its pins, and return that venv's Python."""
    say("report: it pins other packages than those that are running, so it gets a venv of its own")
    command = [*make_command(os.listdir(project)).split(), "setup", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=project, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    return None if done.returncode else str(project / ".venv/bin/python")


def _tell_github(report: str) -> None:
    """Hand the report to the job's summary, and to the job that comments."""
    end = uuid4().hex
    texts = {"GITHUB_STEP_SUMMARY": report, "GITHUB_OUTPUT": f"report<<{end}\n{report}{end}\n"}
    for variable, text in texts.items():
        if path := os.environ.get(variable):
            with open(path, "a", encoding="utf-8") as stream:
                stream.write(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m stages.report.pull_request", description=__doc__)
    parser.add_argument("--base", default="main", help="the branch to be merged into")
    parser.add_argument("--reproduce", action="store_true", help="run both sides here first")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the page")
    parser.add_argument(
        "--accept-new-test-data", action="store_true", help="if they differ, let no loss fail"
    )
    parser.add_argument("--accept-loss", action="store_true", help="pass a loss that is meant")
    arguments = parser.parse_args()
    require_project()
    with comparing(arguments.base, arguments.reproduce) as compared:
        comparison = replace(
            compared,
            accepts_new_test_data=arguments.accept_new_test_data,
            accepts_loss=arguments.accept_loss,
        )
        publish(comparison, arguments.html)
    _tell_github(render(comparison))
    enforce(comparison)
