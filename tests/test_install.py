"""Installing stagewise outside the checkout, from a wheel and from a git URL.

A full install takes minutes, so only `make acceptance` does one. The other venvs borrow the
packages that stagewise declares, and no others, from the running one.
"""

import functools
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from stagewise.scaffold.wheel import WHEEL, build_wheel
from tests.projects import REPO, SMALL, STAGES, Project, call, stages_run
from tests.python.agreeing import SCRIPT
from tests.scaffold.copies import copied_project

install, acceptance = pytest.mark.install, pytest.mark.acceptance
# Tests that share an install run in one process.
WITH_WHEEL, WITH_GIT = pytest.mark.xdist_group("wheel"), pytest.mark.xdist_group("git")
ORIGINS = [pytest.param("wheel", marks=WITH_WHEEL), pytest.param("git", marks=WITH_GIT)]
NO_VENV = {"PATH": os.defpath, "PYTHONPATH": ""}
WHEEL_OFFLINE = """
import sys
def refuse(event, _):
    assert not event.startswith(("socket.connect", "socket.getaddrinfo", "subprocess")), event
sys.addaudithook(refuse)
from stagewise.scaffold.wheel import build_wheel
open(sys.argv[1], "wb").write(build_wheel())
"""
IMPORT_ALL = """
import importlib, pkgutil, stagewise
for module in pkgutil.walk_packages(stagewise.__path__, "stagewise."):
    if module.name.endswith("__main__"):
        continue
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert (module.name.split(".")[1], error.name) == ("tuning", "optuna")  # an extra
"""


def activated(venv):
    """The environment of a shell in which the venv is active."""
    return NO_VENV | {"PATH": os.pathsep.join([str(venv / "bin"), os.defpath])}


def empty_venv(folder):
    call(sys.executable, "-m", "venv", folder)
    return activated(folder)


def dependencies(package, extras=()):
    for requirement in map(Requirement, metadata.requires(package) or []):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            yield requirement


@pytest.fixture(scope="module")
def borrowing_venv(tmp_path_factory):
    """Makes a venv that has pip and all that stagewise declares, but not stagewise."""
    shelf, packages = tmp_path_factory.mktemp("shelf"), Path(sysconfig.get_path("purelib"))
    waiting, seen = [Requirement("pip"), *dependencies("stagewise")], set()
    while waiting:
        if (requirement := waiting.pop()) not in seen:
            seen.add(requirement)
            waiting += dependencies(requirement.name, requirement.extras)
    names = {file.parts[0] for package in seen for file in metadata.files(package.name)}
    for name in names - {"..", "__pycache__"}:
        (shelf / name).symlink_to(packages / name)

    def make(folder):
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(shelf))
        for command in ("pip", "dvc"):
            script = folder / "bin" / command
            script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -m {command} "$@"\n')
            script.chmod(0o755)
        return activated(folder)

    return make


@pytest.fixture(scope="module")
def requirement_of(tmp_path_factory):
    """Gives what pip takes to install the working tree, as a `wheel` or from `git`."""
    source = Project(tmp_path_factory.mktemp("source"))
    listing = Project(REPO).git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.split("\0"):
        if (REPO / name).is_file():
            (source.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, source.root / name)
    source.git("init")
    source.commit()

    def requirement(origin):
        if origin == "git":
            # In a requirements file, the pip of Python 3.11 refuses a URL without a host.
            return f"git+file://localhost{source.root}@{source.git('rev-parse', 'HEAD').strip()}"
        folder = tmp_path_factory.mktemp("wheel")
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", source.root, cwd=folder)
        return str(*folder.glob("*.whl"))

    return functools.cache(requirement)


@dataclass
class Installed:
    env: dict  # of the venv that stagewise was installed into
    written: Project  # by its `init`
    clone: Project  # of that, after `make`
    stages: list  # that `make` ran


def first_project(folder, requirement, env, task, prepare_venv):
    """Install stagewise, write a project, and run a fresh clone of it with `make` alone."""
    call("pip", "install", "--constraint", REPO / "constraints.txt", requirement, env=env)
    written, clone = Project(folder / "written"), Project(folder / "a project")
    settings = (f"--set={setting}" for setting in SMALL.get(task, ["train.max_steps=30"]))
    call("stagewise", "init", written.root, "--task", task, *settings, cwd=folder, env=env)
    call("git", "clone", written.root, clone.root)
    if requirement.startswith("git+"):
        clone.edit("requirements.txt", f"./{WHEEL}", f"stagewise @ {requirement}")
        (clone.root / WHEEL).unlink()
    prepare_venv(clone.root / ".venv")
    done = call("make", f"PYTHON={sys.executable}", cwd=clone.root, env=NO_VENV)
    return Installed(env, written, clone, stages_run(done))


@pytest.fixture(scope="module")
def installed(tmp_path_factory, requirement_of, borrowing_venv):
    """By origin: an X-point project from the wheel, and from git a blank one that pins its URL."""

    def installed(origin):
        folder, task = tmp_path_factory.mktemp(origin), "xpoint" if origin == "wheel" else "blank"
        env = borrowing_venv(folder / "venv")
        return first_project(folder, requirement_of(origin), env, task, borrowing_venv)

    return functools.cache(installed)


@install
@WITH_WHEEL
def test_a_wheel_writes_a_whole_project_whose_fresh_clone_runs_with_make(installed):
    project = installed("wheel").clone
    assert installed("wheel").stages == STAGES
    assert project.json("metrics/eval.json")["f1"] > 0.8
    hidden = {".dvc/config", ".gitignore", ".github/workflows/report.yml", "data/points/.gitkeep"}
    assert hidden <= set(project.git("ls-files").splitlines())
    assert project.git("diff", "--name-only") == ""
    for root in (project.root, REPO):
        call("actionlint", cwd=root)


@install
@WITH_GIT
def test_a_project_that_pins_a_git_url_runs_with_that_revision_alone(installed):
    project, venv = installed("git").clone, installed("git").clone.root / ".venv"
    assert installed("git").stages == ["fingerprint", "train", "evaluate", "folds"]
    other = project.copy(project.root.with_name("other"))
    pins = (other.root / "requirements.txt").read_text()
    (other.root / "requirements.txt").write_text(re.sub(r"@[0-9a-f]{40}", "@v9", pins))
    done = call("python", "-m", "stages.train", cwd=other.root, env=activated(venv), status=2)
    assert "is another one" in done.stderr


@install
@WITH_GIT
def test_the_declared_dependencies_suffice_for_every_module(installed, tmp_path):
    call("python", "-c", IMPORT_ALL, cwd=tmp_path, env=installed("git").env)
    call("python", "-c", "import pytest", cwd=tmp_path, env=installed("git").env, status=1)


@install
@pytest.mark.parametrize("origin", ORIGINS)
def test_every_kind_of_install_packs_the_same_wheel_offline(origin, installed, tmp_path):
    """This process has an editable install, and the wheel's project has a vendored one."""
    made, expected = installed(origin), build_wheel()
    assert (made.written.root / WHEEL).read_bytes() == expected
    for env in (made.env, activated(made.clone.root / ".venv")):
        call("python", "-c", WHEEL_OFFLINE, "packed.whl", cwd=tmp_path, env=env)
        assert (tmp_path / "packed.whl").read_bytes() == expected
    with ZipFile(tmp_path / "packed.whl") as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("info/licenses/LICENSE"))
        assert wheel.read(name) == (REPO / "LICENSE").read_bytes()


@pytest.mark.parametrize(
    ("origin", "task"),
    [
        pytest.param("wheel", "xpoint", marks=[install, WITH_WHEEL]),
        pytest.param("git", "blank", marks=[install, WITH_GIT]),
        *(
            pytest.param("wheel", task, marks=[acceptance, WITH_WHEEL])
            for task in ("table", "tags", "masks", "particles", "blank")
        ),
    ],
)
def test_python_predicts_what_the_command_does_twice(origin, task, installed, tmp_path):
    env, project = installed(origin).env, installed(origin).clone
    if not (project.root / "stages" / task).exists():
        project = Project(tmp_path / "project")
        settings = (f"--set={setting}" for setting in [*SMALL.get(task, ()), "train.max_steps=30"])
        call("stagewise", "init", project.root, "--task", task, *settings, cwd=tmp_path, env=env)
        project.dvc("repro", "train", env=env)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    script = shutil.copy(SCRIPT, elsewhere)
    done = call("python", script, task, project.root, cwd=elsewhere, env=env)
    assert not done.stderr
    library = Path(done.stdout.strip())
    assert library.is_relative_to(installed(origin).written.root.with_name("venv"))
    assert library.with_name("py.typed").exists()


@install
@pytest.mark.parametrize("origin", ORIGINS)
def test_a_copied_project_upgrades_and_runs_with_make(origin, installed, borrowing_venv, tmp_path):
    project = copied_project("0.5.0", tmp_path / "project", "table", f"--set={SMALL['table'][0]}")
    call("stagewise", "upgrade", cwd=project.root, env=installed(origin).env)
    assert (project.root / WHEEL).read_bytes() == build_wheel()
    assert not (project.root / "stages/engine").exists()
    borrowing_venv(project.root / ".venv")
    call("make", "setup", cwd=project.root, env=NO_VENV)
    done = project.dvc("repro", "convert", env=activated(project.root / ".venv"))
    assert stages_run(done) == ["fingerprint", "simulate", "convert"]


@install
@WITH_WHEEL
def test_the_workflows_own_steps_report_without_torch_or_dvc(installed, tmp_path):
    project, runner = installed("wheel").clone, tmp_path / "runner"
    project.git("switch", "--create", "first")
    project.commit()
    call("git", "clone", "--depth=2", project.root.as_uri(), runner)
    workflow = YAML().load(runner / ".github/workflows/report.yml")
    env = empty_venv(tmp_path / "venv") | dict(workflow["env"])
    env |= {"GITHUB_BASE_REF": "main", "RUNNER_TEMP": str(tmp_path), "PIP_COMPILE": "0"}
    env |= {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    for step in workflow["jobs"]["report"]["steps"]:
        if step.get("name") in ("Install", "Report"):
            call("bash", "-ec", step["run"], cwd=runner, env=env)
    assert (tmp_path / "summary").read_text().startswith("### First metrics: `noisy.f1` is")
    assert "<img" in (tmp_path / "report.html").read_text()
    assert not {"torch", "dvc"} & set(call("pip", "list", env=env).stdout.split())


def stand_in(folder, name, version, code="", needs=""):
    """Write a wheel of one module."""
    folder.mkdir(parents=True, exist_ok=True)
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": code,
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
    }
    files[f"{about}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{about}/RECORD"])
    with ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


@install
@WITH_GIT
def test_make_installs_the_build_of_torch_that_is_asked_for_and_a_swapped_wheel(tmp_path):
    """The wheels are stand-ins, and the project is cut down to needing nothing else."""
    root, pin = tmp_path / "project", "2.13.0"
    wheel = stand_in(root / "vendor", "stagewise", "1.0", "print('first')")
    shutil.copy(REPO / "stagewise/scaffold/template/shared/Makefile", root)
    (root / "requirements.txt").write_text(f"./vendor/{wheel.name}\ntorch=={pin}\ncuda==1\n")
    for build in ("cpu", "cu126"):
        page = tmp_path / build / "torch"
        stand_in(page, "cuda", "1")
        stand_in(page, "driver", "1")
        stand_in(page, "torch", f"{pin}+{build}", needs="Requires-Dist: driver" * (build != "cpu"))

    def packages(*choice):
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(root), "PIP_CONFIG_FILE": os.devnull}
        call("make", "setup", f"TORCH_INDEX={tmp_path}", *choice, cwd=root, env=env)
        return {path.stem for path in root.glob(".venv/lib/*/site-packages/*.dist-info")}

    assert {f"torch-{pin}+cu126", "driver-1"} <= packages("TORCH=cu126")
    call("make", "--question", "setup", cwd=root)
    assert f"torch-{pin}+cpu" in packages("TORCH=cpu")
    assert f"torch-{pin}+cu126" in packages("TORCH=cu126")

    stand_in(root / "vendor", "stagewise", "1.0", "print('other')")
    os.utime(wheel, (0, 0))
    assert f"torch-{pin}+cu126" in packages()
    said = call(root / ".venv/bin/python", "-c", "import stagewise", cwd=tmp_path).stdout
    assert said == "other\n"


@acceptance
@pytest.mark.parametrize("origin", ORIGINS)
def test_a_full_install_writes_a_project_that_installs_and_runs(origin, requirement_of, tmp_path):
    env = empty_venv(tmp_path / "venv")
    made = first_project(tmp_path, requirement_of(origin), env, "xpoint", lambda _: None)
    assert made.stages == stages_run(made.written.dvc("repro", env=env)) == STAGES
    assert made.clone.json("metrics/eval.json")["f1"] > 0.8


@acceptance
@WITH_WHEEL
def test_the_pull_request_of_an_upgrade_runs_each_side_with_its_own_code(installed, tmp_path):
    """The base pins another tqdm, and so gets a full install from its own Makefile."""
    env = installed("wheel").env
    project = copied_project("0.5.0", tmp_path / "project", "blank", "--set=train.max_steps=30")
    project.edit("requirements.txt", f"tqdm=={metadata.version('tqdm')}", "tqdm==4.66.5")
    project.dvc("repro")
    project.commit()
    project.git("switch", "--create", "upgrade")
    call("stagewise", "upgrade", cwd=project.root, env=env)
    project.dvc("repro", env=env)
    project.commit()
    command = "python", "-m", "stages.report.pull_request", "--reproduce"
    done = call(*command, cwd=project.root, env=env)
    assert done.stderr.count("gets a venv of its own") == 1
    assert "Both sides were reproduced" in done.stdout
