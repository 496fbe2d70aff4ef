"""Report on a pull request, and exit 1 if its check fails."""

import argparse
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from stagewise.core.console import UserError, say
from stagewise.core.dvc_yaml import PIPELINE
from stagewise.core.metric_files import METRICS
from stagewise.pipeline.programs import ask_git, dvc, git
from stagewise.report.command import enforce, publish
from stagewise.report.comparison import Comparison
from stagewise.report.markdown import render
from stagewise.report.results import Fault, Side, read_side
from stagewise.report.revision import HERE, committed, require_project, working_tree


def fork_point(branch: str) -> str:
    """Find where HEAD left the branch, so that what others merged since is not held against it."""
    remote = "origin" in git(HERE, "remote").split()
    target = f"refs/remotes/origin/{branch}" if remote else branch
    shallow = git(HERE, "rev-parse", "--is-shallow-repository") == "true"
    for depth in ["--depth=50", "--unshallow"] if shallow else ["--no-tags"]:
        if remote:
            git(HERE, "fetch", "--quiet", depth, "origin", f"+refs/heads/{branch}:{target}")
        if commit := ask_git(HERE, "merge-base", "--end-of-options", "HEAD", target):
            return commit
    raise UserError(f"{branch}: there is no such branch that shares a commit with HEAD")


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
    from dvc.repo import Repo

    with Repo() as own:
        cache = own.cache.local_cache_dir
    if (local := Path(".dvc/config.local")).is_file():
        shutil.copy(local, project / local)
    dvc(project, "cache", "dir", "--local", cache)
    dvc(project, "checkout", quiet=True)  # of what the cache has, such as data from `dvc add`
    (project / METRICS).unlink(missing_ok=True)  # or DVC might keep the committed metrics
    return dvc(project, "repro")


@contextmanager
def comparing(branch: str, reproduce: bool) -> Iterator[Comparison]:
    commit = fork_point(branch)
    base, head = read_side(committed(commit, branch)), read_side(committed("HEAD", "pull request"))
    if not reproduce:
        yield Comparison(base, head)
        return
    with reproduced(commit, base) as new_base, reproduced("HEAD", head) as new_head:
        if not new_head:
            fault = Fault("irreproducible", "`dvc repro` failed; the job's log says why.")
            yield Comparison(base, replace(head, fault=fault))
        else:
            sides = "Both sides were" if new_base else "Only the pull request was"
            head = replace(new_head, fault=head.fault or new_head.fault)
            yield Comparison(new_base or base, head, [f"{sides} reproduced on one machine."])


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
        "--accept-new-test-data", action="store_true", help="if they differ, let no metric fail"
    )
    arguments = parser.parse_args()
    require_project()
    with comparing(arguments.base, arguments.reproduce) as compared:
        comparison = replace(compared, accepts_new_test_data=arguments.accept_new_test_data)
        publish(comparison, arguments.html)
    _tell_github(render(comparison))
    enforce(comparison)
