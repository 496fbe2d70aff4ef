import copy
import re
import shutil
import sys
import sysconfig
from importlib import metadata
from zipfile import ZipFile

import pytest
from ruamel.yaml import YAML

from stagewise.report.pull_request import pins_are_installed
from tests.projects import REPO, Project, call
from tests.report.github import PAGE, SERVER, WORKFLOW, serving


@pytest.fixture
def quiz(quiz):
    """With the script that every project has."""
    shutil.copytree(REPO / "stages/report", quiz.root / "stages/report")
    shutil.copy(REPO / "stages/__init__.py", quiz.root / "stages")
    quiz.edit(".gitignore", "/data/", "__pycache__/\n/data/")
    quiz.commit()
    return quiz


def shallow_clone(origin, branch):
    clone = Project(origin.root.with_name("runner"))
    call("git", "clone", "--depth=1", "--branch", branch, origin.root.as_uri(), clone.root)
    return clone


def pull_request(clone, *arguments, status=0):
    files = {
        name: str(clone.root.with_name(name)) for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")
    }
    command = sys.executable, "-m", "stages.report.pull_request", "--base", "main", *arguments
    done = call(*command, cwd=clone.root, env=files, status=status)
    assert clone.root.with_name("GITHUB_STEP_SUMMARY").read_text() == done.stdout
    output = clone.root.with_name("GITHUB_OUTPUT").read_text()
    assert re.fullmatch(r"report<<(\w+)\n(.*)\1\n", output, re.DOTALL)[2] == done.stdout
    assert clone.git("status", "--porcelain") == ""
    return done


def test_a_shallow_clone_without_the_source_is_compared_with_where_it_branched(quiz, tmp_path):
    source = (quiz.root / "questions.txt").rename(tmp_path / "on the cluster.txt")
    quiz.rerun({"convert.source": str(source)})
    quiz.commit()
    quiz.git("branch", "feature")
    quiz.rerun({"train.skill": 0.95})  # merged by someone else in the meantime
    quiz.commit()
    quiz.git("switch", "feature")
    quiz.rerun({"train.skill": 0.8})
    quiz.commit()
    source.unlink()
    report = pull_request(shallow_clone(quiz, "feature")).stdout
    assert report.startswith("### Better")
    assert "`train.skill` `0.7` → `0.8`" in report
    assert "`stagewise merge origin/main`" in report


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--reproduce"]])
def test_stale_committed_metrics_fail_whether_or_not_it_reproduces(quiz, flags):
    quiz.git("switch", "--create", "feature")
    quiz.set("train.skill", 0.8)
    quiz.commit()
    report = pull_request(shallow_clone(quiz, "feature"), *flags, status=1).stdout
    assert "Rerun `evaluate` (`train.skill` changed)" in report
    assert ("**better**" in report) == bool(flags)


@pytest.mark.slow
def test_reproducing_runs_only_changed_stages_twice(quiz):
    quiz.git("switch", "--create", "feature")
    quiz.rerun({"train.skill": 0.5})
    quiz.commit()
    clone = shallow_clone(quiz, "feature")
    done = pull_request(clone, "--reproduce", "--html", clone.root.with_name("a.html"), status=1)
    assert re.findall(r"Running stage '(\w+)'", done.stderr) == ["convert", "evaluate", "evaluate"]
    assert done.stdout.startswith("### Worse")
    assert "reproduced on one machine" in clone.root.with_name("a.html").read_text()
    assert len(clone.git("worktree", "list").splitlines()) == 1


@pytest.mark.slow
def test_a_pull_request_that_cannot_be_reproduced_fails(quiz):
    quiz.git("switch", "--create", "feature")
    (quiz.root / "questions.txt").rename(quiz.root / "data/questions.txt")
    quiz.rerun({"convert.source": "data/questions.txt"})
    quiz.commit()
    report = pull_request(shallow_clone(quiz, "feature"), "--reproduce", status=1).stdout
    assert report.startswith("### Irreproducible metrics in `pull request`")


# The venv borrows this one's packages, and has a package of its own that the quiz imports.
MAKEFILE = """
setup:
\t$(PYTHON) -m venv --without-pip .venv
\techo "{packages}" > .venv/lib/python{0}.{1}/site-packages/borrowed.pth
\tcp requirements.txt .venv/lib/python{0}.{1}/site-packages/pinned.txt
"""
TELL = """
import pathlib, site, sys
pinned = pathlib.Path(site.getsitepackages()[0], "pinned.txt")
print(sys.argv[1], "runs with", pinned.read_text().strip() if pinned.exists() else "this venv")
"""


@pytest.mark.slow
def test_a_side_with_other_pins_runs_in_a_venv_that_its_makefile_builds(quiz):
    makefile = MAKEFILE.format(*sys.version_info, packages=sysconfig.get_path("purelib"))
    (quiz.root / "stagewise.mk").write_text(makefile)
    (quiz.root / "Makefile").write_text("setup:\n\tfalse\n")
    quiz.edit(".gitignore", "/data/", "/.venv/\n/data/")
    quiz.edit("dvc.yaml", "stages:", "stages:\n  elsewhere: {cmd: exit 1}")
    (quiz.root / "requirements.txt").write_text("tqdm==1.0\n")
    with (quiz.root / "quiz_stages.py").open("a") as script:
        script.write(TELL)
    quiz.dvc("repro", "evaluate")
    quiz.commit()
    quiz.git("switch", "--create", "feature")
    (quiz.root / "requirements.txt").write_text(f"tqdm=={metadata.version('tqdm')}\n")
    quiz.set("train.skill", 0.8)
    quiz.dvc("repro", "evaluate")
    quiz.commit()
    done = pull_request(shallow_clone(quiz, "feature"), "--reproduce")
    assert re.findall("evaluate runs with (.*)", done.stderr) == ["tqdm==1.0", "this venv"]
    assert "Both sides were reproduced" in done.stdout


def test_the_running_environment_serves_only_a_side_that_pins_it(project):
    requirements, (wheel,) = project.root / "requirements.txt", project.root.glob("vendor/*.whl")
    stock = requirements.read_text()
    for line, expected in [
        ("", True),
        ("pytest>=7  # ours", True),
        ("absent; python_version < '3'", True),
        ("absent", False),
        ("pytest<7", False),
        ("-e .", False),
        ("pytest @ https://example.invalid/pytest.zip", False),
    ]:
        requirements.write_text(f"{stock}{line}\n")
        assert pins_are_installed(project.root) == expected, line
    requirements.write_text(stock)
    with ZipFile(wheel, "a") as archive:
        archive.writestr("stagewise/more.py", "")
    assert not pins_are_installed(project.root)


@pytest.mark.parametrize(
    ("dependency", "constraint", "expected"),
    [("numpy", "absent==1", True), ("absent", "absent==1", False), ("numpy", "tqdm==1", False)],
)
def test_this_repositorys_sides_go_by_their_constraints(tmp_path, dependency, constraint, expected):
    (tmp_path / "pyproject.toml").write_text(f"project.dependencies = ['{dependency}']")
    (tmp_path / "constraints.txt").write_text(constraint)
    assert pins_are_installed(tmp_path) == expected


def test_the_repos_workflow_is_a_projects_with_reproducing_on(tiny):
    own, written = (YAML().load(root / WORKFLOW) for root in (REPO, tiny.root))
    assert (own["env"]["REPRODUCE"], written["env"]["REPRODUCE"]) == ("true", "false")
    assert (REPO / own["env"]["PINS"]).exists()
    for workflow in (own, written):
        del workflow["env"]["REPRODUCE"], workflow["env"]["PINS"]
        del workflow["jobs"]["report"]["steps"][3]["with"]["python-version"]
    assert own == written
    assert own["jobs"]["report"]["permissions"] == {"contents": "read", "actions": "read"}
    assert "secrets" not in (REPO / WORKFLOW).read_text()


@pytest.fixture
def github(quiz, tmp_path):
    """A pull request with a better model."""
    quiz.git("switch", "--create", "feature")
    quiz.rerun({"train.skill": 0.8})
    quiz.commit()
    with serving(quiz, tmp_path) as github:
        yield github


@pytest.mark.slow
def test_one_comment_names_its_commits_and_never_outlasts_a_failed_job(github, quiz):
    others = [
        {"id": number, "user": {"type": kind}, "body": body}
        for number, (kind, body) in enumerate(
            50 * [("User", "<!-- stagewise: Metrics -->\nquoted"), ("Bot", "another's")]
        )
    ]
    github.comments += copy.deepcopy(others)
    head, base = quiz.git("rev-parse", "feature", "main").split()
    assert github.run("opened").conclusion == "success"
    better = github.comment
    assert "### Better" in better
    assert f"commit {head[:10]} with {base[:10]}" in better
    assert PAGE in better
    assert "stagewise merge" not in better

    (quiz.root / "constraints.txt").write_text("./vendor/stagewise-9-py3-none-any.whl\n")
    for ending in (
        {"actions/checkout": "failure"},
        {"actions/setup-python": "failure"},
        {"Install": None},  # which really runs, and finds no wheel
        {"Report": "failure"},
        {"Report": "cancelled"},  # as at the time limit
    ):
        github.comments[-1]["body"] = better
        assert github.run("synchronize", ending).conclusion != "success"
        assert "### No report" in github.comment
        assert f"commit {head} against {base}" in github.comment
        assert "Better" not in github.comment
        assert PAGE not in github.comment
    assert github.comments[:-1] == others


@pytest.mark.slow
def test_a_failed_upload_fails_nothing_and_is_not_linked(github):
    assert github.run("opened", {"actions/upload-artifact": "failure"}).conclusion == "success"
    assert "### Better" in github.comment
    assert re.findall(r"\]\((.*?)\)", github.comment) == [f"{SERVER}/lab/plasma/actions/runs/1"]


@pytest.fixture
def unchanged(quiz, tmp_path):
    """A pull request for the tests that say themselves how its report ends."""
    with serving(quiz, tmp_path) as github:
        yield github


PASSING, FAILING, STOPPED = ({"Report": end} for end in ("success", "failure", "cancelled"))
UNRELATED = [
    ("labeled", {"label": {"name": "documentation"}}),
    ("unlabeled", {"label": {"name": "test"}}),
    ("edited", {"changes": {"title": {"from": "Draft"}}}),
]


def test_an_older_run_leaves_the_comment_of_a_newer_one(unchanged):
    older = unchanged.run("opened", PASSING)
    unchanged.run("synchronize", FAILING)
    newer = unchanged.comment
    unchanged.run_again(older, STOPPED)
    assert unchanged.comment == newer


def test_a_refused_comment_is_a_warning_only_for_a_token_that_may_not_write(unchanged):
    unchanged.token = "read"
    assert "::warning::" in unchanged.run("opened", PASSING).log
    unchanged.token = "expired"
    assert "GitHub refused the comment: HTTP Error 401" in unchanged.run("opened", PASSING).log
    assert not unchanged.comments


@pytest.mark.parametrize(("first", "opposite"), [(PASSING, FAILING), (FAILING, PASSING)])
def test_an_unrelated_event_repeats_the_verdict_and_cancels_nothing(unchanged, first, opposite):
    unchanged.run("opened", opposite)
    unchanged.run("reopened", first)
    comment = unchanged.comment
    for action, details in UNRELATED:
        run = unchanged.run(action, opposite, **details)
        assert (run.conclusion, run.cancels, "Install" in run.steps) == (
            first["Report"],
            False,
            False,
        )
        assert unchanged.comment == comment
    assert unchanged.run_again(run, opposite).conclusion == opposite["Report"]


def test_an_unrelated_event_runs_the_check_if_the_commit_has_no_verdict(unchanged, quiz):
    action, details = UNRELATED[0]
    unchanged.run("opened", PASSING)
    quiz.git("commit", "--allow-empty", "--message", "Another")
    assert unchanged.run(action, FAILING, **details).conclusion == "failure"
    unchanged.run("reopened", PASSING)
    unchanged.run("reopened", STOPPED)
    assert unchanged.run(action, FAILING, **details).conclusion == "failure"
    unchanged.run("reopened", PASSING)
    unchanged.token = "expired"
    assert unchanged.run(action, FAILING, **details).conclusion == "failure"


def test_a_changed_base_and_each_label_that_the_check_reads_run_it_again(unchanged):
    unchanged.run("opened", PASSING)
    run = unchanged.run("edited", FAILING, changes={"base": {"ref": {"from": "old"}}})
    assert (run.conclusion, run.cancels) == ("failure", True)
    labels = re.findall(r"labels\.\*\.name, '(.*?)'", (REPO / WORKFLOW).read_text())
    assert "new-test-data" in labels
    for name in labels:
        assert unchanged.run("labeled", PASSING, label={"name": name}).conclusion == "success"
        assert unchanged.run("unlabeled", FAILING, label={"name": name}).conclusion == "failure"


def test_the_workflow_accepts_new_test_data_only_with_the_label(unchanged, quiz):
    quiz.git("switch", "--create", "feature")
    quiz.rerun({"convert.groups": 13, "train.skill": 0.6})
    quiz.commit()
    assert unchanged.run("opened").conclusion == "failure"
    assert "### Different test data (worse)" in unchanged.comment
    unchanged.labels = ["new-test-data"]
    assert unchanged.run("labeled", label={"name": "new-test-data"}).conclusion == "success"
    assert "### Different test data (accepted)" in unchanged.comment


def test_the_workflow_accepts_a_loss_only_with_the_label(unchanged, quiz):
    quiz.git("switch", "--create", "feature")
    quiz.rerun({"train.skill": 0.6})
    quiz.commit()
    assert unchanged.run("opened").conclusion == "failure"
    unchanged.labels = ["accept-loss"]
    assert unchanged.run("labeled", label={"name": "accept-loss"}).conclusion == "success"
    assert "### Worse (accepted)" in unchanged.comment
