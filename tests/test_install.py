"""Installing into a clean venv outside the checkout, which takes minutes and a package index."""

import os
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from ruamel.yaml import YAML

from tests.projects import REPO, SMALL, STAGES, TINY, Project, call, stages_run
from tests.python.agreeing import SCRIPT


def venv(folder):
    """The environment of a shell in which a new venv is active."""
    call(sys.executable, "-m", "venv", folder)
    return {"PATH": os.pathsep.join([str(folder / "bin"), os.defpath]), "PYTHONPATH": ""}


def first_project(folder, requirement):
    env = venv(folder / "venv")
    call("pip", "install", "--constraint", REPO / "constraints.txt", requirement, env=env)
    project = Project(folder / "a project")
    settings = (f"--set={setting}" for setting in TINY)
    call("stagewise", "init", project.root, *settings, cwd=folder, env=env)
    assert stages_run(project.dvc("repro", env=env)) == STAGES
    assert project.json("metrics/eval.json")["f1"] > 0.8
    project.env = env
    return project


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call("git", "clone", REPO, folder / "clone")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", folder / "clone", cwd=folder)
    return first_project(folder, *folder.glob("*.whl"))


@pytest.mark.install
def test_a_wheel_writes_a_whole_project_whose_workflow_passes_actionlint(from_wheel):
    hidden = {".dvc/config", ".gitignore", ".github/workflows/report.yml", "data/points/.gitkeep"}
    assert hidden <= set(from_wheel.git("ls-files").splitlines())
    for root in (from_wheel.root, REPO):
        call("actionlint", cwd=root)


@pytest.mark.install
@pytest.mark.parametrize("task", [*SMALL, "blank"])
def test_from_a_wheel_python_predicts_what_the_command_does_twice(task, from_wheel, tmp_path):
    env, project = from_wheel.env, from_wheel if task == "xpoint" else Project(tmp_path / "project")
    if task != "xpoint":
        settings = (f"--set={it}" for it in [*SMALL.get(task, ()), "train.max_steps=30"])
        call("stagewise", "init", project.root, "--task", task, *settings, cwd=tmp_path, env=env)
        project.dvc("repro", "train", env=env)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    script = shutil.copy(SCRIPT, elsewhere)
    done = call("python", script, task, project.root, cwd=elsewhere, env=env)
    assert not done.stderr
    installed = Path(done.stdout.strip())
    assert installed.is_relative_to(from_wheel.root.parent / "venv")
    assert installed.with_name("py.typed").exists()


@pytest.mark.install
def test_the_workflows_own_steps_report_without_torch_or_dvc(from_wheel, tmp_path):
    from_wheel.git("switch", "--create", "first")
    from_wheel.commit()
    runner = tmp_path / "runner"
    call("git", "clone", "--depth=2", from_wheel.root.as_uri(), runner)
    workflow = YAML().load(runner / ".github/workflows/report.yml")
    env = venv(tmp_path / "venv") | dict(workflow["env"])
    env |= {"GITHUB_BASE_REF": "main", "RUNNER_TEMP": str(tmp_path)}
    env |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    for step in workflow["jobs"]["report"]["steps"]:
        call("bash", "-ec", step.get("run", ""), cwd=runner, env=env)
    assert (tmp_path / "summary").read_text().startswith("### First metrics: `noisy.f1` is")
    assert "<img" in (tmp_path / "report.html").read_text()
    assert not {"torch", "dvc"} & set(call("pip", "list", env=env).stdout.split())


@pytest.mark.install
def test_make_installs_the_build_of_torch_that_is_asked_for(from_wheel, tmp_path):
    """The builds are empty wheels, and the project is cut down to needing nothing else."""
    project, pin = from_wheel.copy(tmp_path / "project"), "2.13.0"
    (project.root / "requirements.txt").write_text(f"torch=={pin}\n")
    for build in ("cpu", "cu126"):
        (page := tmp_path / build / "torch").mkdir(parents=True)
        with ZipFile(page / f"torch-{pin}+{build}-cp311.py3-none-any.whl", "w") as wheel:
            about = f"torch-{pin}+{build}.dist-info"
            wheel.writestr(
                f"{about}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {pin}+{build}"
            )
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(
                f"{about}/RECORD", f"{about}/METADATA,,\n{about}/WHEEL,,\n{about}/RECORD,,"
            )

    def installed(*choice):
        call("make", "setup", f"TORCH_INDEX={tmp_path}", *choice, cwd=project.root)
        return call(project.root / ".venv/bin/pip", "freeze", "--exclude-editable").stdout.strip()

    assert installed("TORCH=cu126") == installed() == f"torch=={pin}+cu126"
    assert installed("TORCH=cpu").count(f"torch=={pin}+cpu") == 1
    assert f"torch=={pin}+cu126" in installed("TORCH=cu126")


@pytest.mark.acceptance
def test_an_install_from_a_git_url_works(tmp_path):
    first_project(tmp_path, f"git+{REPO.as_uri()}")
