import json
import re
import shutil
import sys
import sysconfig
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from urllib.parse import parse_qs, urlsplit
from zipfile import ZipFile

import pytest
from ruamel.yaml import YAML

from stagewise.report.pull_request import pins_are_installed
from tests.projects import REPO, Project, call

WORKFLOW = ".github/workflows/report.yml"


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


@pytest.mark.parametrize(("labelled", "status"), [("false", 1), ("true", 0)])
def test_the_workflow_accepts_new_test_data_only_with_the_label(quiz, tmp_path, labelled, status):
    quiz.git("switch", "--create", "feature")
    quiz.rerun({"convert.groups": 13, "train.skill": 0.6})
    quiz.commit()
    workflow = YAML().load(REPO / WORKFLOW)
    (step,) = (step for step in workflow["jobs"]["report"]["steps"] if step.get("id") == "report")
    assert "labels.*.name, 'new-test-data'" in step["env"]["ACCEPTED"]
    assert {"labeled", "unlabeled", "synchronize"} <= set(workflow["on"]["pull_request"]["types"])
    env = {"ACCEPTED": labelled, "GITHUB_BASE_REF": "main", "RUNNER_TEMP": str(tmp_path)}
    done = call("bash", "-e", "-c", step["run"], cwd=quiz.root, env=env, status=status)
    assert done.stdout.startswith("### Different test data")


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
        del workflow["jobs"]["report"]["steps"][1]["with"]["python-version"]
    assert own == written
    assert own["jobs"]["report"]["permissions"] == {"contents": "read"}
    assert "secrets" not in (REPO / WORKFLOW).read_text()


class MockGitHub(BaseHTTPRequestHandler):
    def answer(self):
        comments, url = self.server.comments, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path, reply = url.path.removeprefix("/repos/lab/plasma/issues/"), {}
        status = {"Bearer write": 200, "Bearer read": 403}.get(self.headers["Authorization"], 401)
        if (self.command, path) == ("GET", "7/comments"):
            page, size = (int(parse_qs(url.query)[key][0]) for key in ("page", "per_page"))
            reply = comments[(page - 1) * size : page * size]
        elif status == 200 and (self.command, path) == ("POST", "7/comments"):
            comments.append({"id": len(comments), "user": {"type": "Bot"}, **body})
        elif status == 200:
            comments[int(path.removeprefix("comments/"))] |= body
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = answer


def test_there_is_one_comment_and_it_is_updated(tiny, tmp_path):
    """The workflow's own steps run, and post with a Python that has only the project's wheel."""
    workflow = YAML().load(tiny.root / WORKFLOW)
    _, install, post = workflow["jobs"]["comment"]["steps"]
    runner = {"RUNNER_TEMP": str(tmp_path), "PIP_NO_INDEX": "1", **workflow["env"]}
    assert "env" not in install  # and so no token
    call("bash", "-ec", install["run"], cwd=tiny.root, env=runner)
    assert [path.name.split("-")[0] for path in tmp_path.glob("library/*.dist-info")] == [
        "stagewise"
    ]

    def comment(report, token="write", status=0):
        env = {
            "GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}",
            "GITHUB_REPOSITORY": "lab/plasma",
            "GITHUB_WORKFLOW": "Metrics",
            "GITHUB_TOKEN": token,
            "PULL_REQUEST": "7",
            "REPORT": report,
            "no_proxy": "127.0.0.1",
        }
        command = post["run"].replace("python3", "python3 -S")  # without site-packages
        return call("bash", "-ec", command, cwd=tiny.root, env=runner | env, status=status)

    others = [
        {"id": number, "user": {"type": kind}, "body": body}
        for number, (kind, body) in enumerate(
            50 * [("User", "<!-- stagewise: Metrics -->\nquoted"), ("Bot", "another's")]
        )
    ]
    with HTTPServer(("127.0.0.1", 0), MockGitHub) as server:
        server.comments = [dict(other) for other in others]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        comment("first")
        comment("second → better")
        assert "::warning::" in comment("third", token="read").stdout
        assert "401" in comment("fourth", token="none", status=1).stderr
        server.shutdown()
    assert server.comments[:-1] == others
    assert server.comments[-1]["body"].endswith("\nsecond → better")
