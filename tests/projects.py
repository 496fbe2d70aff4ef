"""Driving real projects and commands, as a user does."""

import contextlib
import copy
import csv
import importlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from unittest import mock

from ruamel.yaml import YAML

REPO = Path(__file__).parents[1]
TEMPLATE = REPO / "stagewise/scaffold/template"
STAGES = ["fingerprint", "simulate", "convert", "label", "patchify", "train", "evaluate", "folds"]
TINY = [
    "simulate.runs=10",
    "simulate.sheets=2",
    "simulate.frames=2",
    "simulate.modes=48",
    "simulate.size=80",
    "simulate.wavenumber=3.5",
    "simulate.diffusivity=0.03",
    "patchify.size=24",
    "patchify.max_patches=320",
    "train.max_epochs=4",
]
HEATMAP = {  # the settings that docs/xpoint.md gives for your own labels
    "model.target": "heatmap",
    "train.optimizer": "adamw",
    "train.lr": 0.01,
}
SMALL = {
    "xpoint": TINY,
    "tags": [
        "simulate.documents=1200",
        "simulate.labels=12",
        "simulate.words=30",
        "model.width=32",
        "train.lr=0.01",
    ],
    "table": ["simulate.rows=2000", "model.width=32", "train.max_epochs=12", "train.lr=0.01"],
    "masks": [
        "simulate.pictures=160",
        "simulate.size=32",
        "patchify.size=24",
        "patchify.max_patches=640",
        "train.batch_size=8",
    ],
    "particles": [
        "simulate.train=12",
        "simulate.valid=1",
        "simulate.test=6",
        "simulate.steps=40",
        "simulate.cells=8",
        "model.latent=24",
        "model.steps=2",
        "train.batch_size=8",
        "train.max_epochs=2",
        "train.lr=0.01",
    ],
}


def call(*command, cwd=None, env=None, status=0):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def in_this_process(main, cwd=None, env=None, status=0):
    """Run a stage or command as `call` would, without the seconds that a new Python takes."""
    from stagewise import run

    with (
        TemporaryFile("w+", encoding="utf-8") as out,
        TemporaryFile("w+", encoding="utf-8") as err,
        contextlib.chdir(cwd or "."),
        mock.patch.dict(os.environ, env or {}),
    ):
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                code = run(main) or 0
        except SystemExit as ended:
            code = ended.code or 0
        done = subprocess.CompletedProcess(
            main, code, *(it.seek(0) or it.read() for it in (out, err))
        )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def script(name):
    """Import a stock stage's script, such as `train` or `table.convert`, into this process."""
    folder = name.partition(".")[0] if "." in name else "shared"
    return importlib.import_module(f"stagewise.scaffold.template.{folder}.stages.{name}")


def library_file(definition):
    """Find the one file of the library that has such a line as `class Solver`."""
    start = re.compile(rf"^{definition}\b", re.MULTILINE)
    (path,) = (path for path in REPO.glob("stagewise/**/*.py") if start.search(path.read_text()))
    return path.relative_to(REPO)


def stagewise(*arguments, **options):
    """Run a command in this process."""
    from stagewise.cli import dispatch

    return in_this_process(lambda: dispatch(list(map(str, arguments))), **options)


def refusal(*arguments, **options):
    """The message of a command that must fail as a user's mistake does."""
    done = stagewise(*arguments, status=2, **options)
    assert "Traceback" not in done.stderr
    assert not done.stdout
    return done.stderr


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def row(report, name):
    """The cells of a metric's row in a report."""
    line = next(line for line in report.splitlines() if line.startswith(f"| `{name}`"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def stages_run(done):
    return re.findall(r"Running stage '(\w+)'", done.stdout)


class Project:
    def __init__(self, root):
        self.root = root

    def copy(self, root):
        other = copy.copy(self)
        other.root = shutil.copytree(self.root, root, symlinks=True)
        return other

    def dvc(self, *arguments, **options):
        return call("dvc", *arguments, cwd=self.root, **options)

    def stage(self, module, **options):
        return call(sys.executable, "-m", f"stages.{module}", cwd=self.root, **options)

    def run_here(self, module, **options):
        """Run a stage in this process, by the stock script and with the project's task."""
        return in_this_process(script(module).main, self.root, **options)

    def own_library(self):
        """Run a copy of the library's source, to edit, as stagewise's own repository does."""
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPO / "stagewise", self.root / "stagewise", ignore=ignore)
        shutil.rmtree(self.root / "vendor", ignore_errors=True)
        if (pins := self.root / "requirements.txt").exists():
            lines = pins.read_text().splitlines(keepends=True)
            (self.root / "constraints.txt").write_text("".join(li for li in lines if "==" in li))
            pins.unlink()
        self.edit("dvc.yaml", "requirements.txt, vendor]", "constraints.txt, stagewise]")
        return self

    def stagewise(self, *arguments, **options):
        """Run the installed command in a new process."""
        command = Path(sys.executable).with_name("stagewise")
        return call(command, *arguments, cwd=self.root, **options)

    def check(self, *arguments, status=0):
        done = stagewise("report", "--check", *arguments, cwd=self.root, status=status)
        assert "Traceback" not in done.stderr
        return done.stdout

    def checkpoint_folder(self):
        from stagewise.training.checkpoints import experiment_folder
        from stagewise.training.job import load_job

        with contextlib.chdir(self.root):
            return self.root / experiment_folder("checkpoints", load_job().identity())

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new, 1))

    def stale(self):
        """The stages whose own inputs changed."""
        from dvc.repo import Repo

        with contextlib.chdir(self.root), Repo() as repo:
            return set(repo.status())

    def set(self, key, value):
        yaml = YAML()
        branch = values = yaml.load(self.root / "params.yaml")
        *sections, name = key.split(".")
        for section in sections:
            branch = branch[section]
        branch[name] = value
        yaml.dump(values, self.root / "params.yaml")

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def git(self, *arguments):
        return call("git", *arguments, cwd=self.root).stdout

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message", "Run the pipeline")
