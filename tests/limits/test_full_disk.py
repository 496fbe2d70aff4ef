"""A limit on the size of files stands in for a full disk, which takes privileges to make."""

import hashlib
import json
import re
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.core.files import Format
from stagewise.io.arrays import create_hdf5, open_hdf5
from tests.fields import box, islands, save_run
from tests.forking import Fork
from tests.projects import refusal

needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
CURVES = "metrics/loss.csv", "metrics/steps.csv"  # which change while training runs
STAGES = {
    "xpoint": ["simulate", "convert", "label", "patchify"],
    "table": ["simulate", "convert"],
    "tags": ["simulate", "convert", "augment", "tokenize"],
    "particles": ["simulate", "convert"],
    "masks": ["simulate", "convert", "patchify"],
}
PREDICTIONS = {
    "xpoint": ("data/frames.h5", ["a.csv"]),
    "table": ("data/simulated.csv", ["a.csv"]),
    "tags": ("data/simulated.json", ["a.jsonl"]),
    "particles": ("data/simulated/valid.npz", ["a.npz", "a.h5", "a.gif", "a.pvd"]),
    "masks": ("data/simulated/images", []),
}


def contents(folder):
    files = (it for it in folder.rglob("*") if it.is_file() and "__pycache__" not in it.parts)
    kept = (it for it in files if str(it.relative_to(folder)) not in CURVES)
    return {it: hashlib.md5(it.read_bytes()).hexdigest() for it in kept}


def refused(folder, *arguments, room=None, stdout=subprocess.PIPE):
    """Run a module that must fail in one line and change no file, and give the path it names."""
    before = contents(folder)
    if {"stages.train", "stages.evaluate", "predict", "tune"} & {*arguments}:  # they need torch
        done = Fork("-m", *arguments, cwd=folder, room=room).wait(90)
    else:
        done = subprocess.run(
            [sys.executable, "-B", "-m", *map(str, arguments)],
            cwd=folder,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            timeout=90,
            preexec_fn=room and partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room)),
        )
    *progress, last = done.stderr.splitlines()
    assert done.returncode == 2, done.stderr
    assert not re.search("Traceback|rror|Exception", "\n".join(progress))
    assert contents(folder) == before
    assert "partial" not in last
    return re.fullmatch(r"error: (.*): cannot be written \(.+", last)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        "table",
        *(
            pytest.param(task, marks=pytest.mark.acceptance)
            for task in ("xpoint", "tags", "particles", "masks")
        ),
    ],
)
def test_each_stage_names_its_output_and_keeps_the_earlier_one(trained, tmp_path, task):
    root = trained(task).copy(tmp_path / "project").root
    for module in (*(f"{task}.{it}" for it in STAGES[task]), "train", "evaluate"):
        named = refused(root, f"stages.{module}", room=40)
        assert (root / named).exists() or named.startswith(("checkpoints/", "/dev/shm", *CURVES))
    source, outs = PREDICTIONS[task]
    for out in outs:
        (root / out).write_text("earlier")
        named = refused(
            root, "stagewise", "predict", "models/model.pt", source, "--out", out, room=40
        )
        assert named in (out, "a_vtu") or task == "table"  # which first needs a temporary copy
    if not outs:
        named = refused(root, "stagewise", "predict", "models/model.pt", source, room=40)
        assert named == "predicted/overlays/000.png"


@pytest.mark.slow
@needs_dev_full
@pytest.mark.parametrize(
    ("module", "output"),
    [
        ("train", "models/model.pt"),
        ("train", "metrics/train.json"),
        ("evaluate", "metrics/eval.json"),
    ],
)
def test_a_stages_outputs_change_together_or_not_at_all(trained, tmp_path, module, output):
    project = trained("table").copy(tmp_path / "project")
    project.set("seed", 5)
    project.set("runtime.checkpoints_path", str(tmp_path / "checkpoints"))
    (project.root / "metrics/units.csv").write_text("earlier")
    (project.root / output).unlink()
    (project.root / output).symlink_to("/dev/full")
    assert refused(project.root, f"stages.{module}") == output


@pytest.mark.slow
def test_reports_and_searches_name_their_file(project, tmp_path, monkeypatch):
    assert refused(project.root, "stagewise", "report", "--html", "a.html", room=40) == "a.html"
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    assert refused(project.root, "stagewise", "tune", room=40) == str(tmp_path / "site")
    project.set("runtime.workers", 1)
    assert refused(project.root, "stages.train", room=40) == "/dev/shm"


@needs_dev_full
@pytest.mark.acceptance
def test_the_rate_finder_names_its_picture(project):
    (project.root / "lr_find.png").symlink_to("/dev/full")
    assert "lr_find.png: cannot be written (No space" in refusal("lr-find", cwd=project.root)


@pytest.mark.parametrize(
    ("command", "room", "named"),
    [
        ("convert run old.h5", 30_000, "old.h5"),
        ("convert a.json old.jsonl --set-aside old.csv", 40, "old.jsonl"),
        ("find run --out old.csv", 40, "old.csv"),
        ("find run --out old.csv --plot plots", 5000, "plots/f_0.png"),
        ("track run --out old.csv --movie old.gif", 5000, "old.gif"),
        ("init new --task table", 2000, "new"),
    ],
)
def test_each_command_names_the_users_file(tmp_path, command, room, named):
    save_run(tmp_path / "run", box(), range(3), lambda _: islands(box())["psi"])
    (tmp_path / "a.json").write_text(json.dumps([{"a": 1}] * 100))
    for suffix in ("h5", "jsonl", "csv", "gif"):
        (tmp_path / f"old.{suffix}").write_text("earlier")
    told = refused(tmp_path, "stagewise", *command.split(), room=room)
    assert told in (named, str(tmp_path / named))


@needs_dev_full
def test_a_full_standard_output_is_named(tmp_path):
    save_run(tmp_path / "run", box(), range(3), lambda _: islands(box())["psi"])
    with open("/dev/full", "w") as full:
        assert refused(tmp_path, "stagewise", "find", "run", stdout=full) == "standard output"


def test_hdf5_survives_a_failure_at_any_point(tmp_path, capfd):
    def write():
        with create_hdf5(tmp_path / "a.h5", Format("test", 1), "") as file:
            for number in range(6):
                file.create_dataset(f"{number}/chunked", data=np.ones((9, 99)), chunks=(2, 50))
                file[f"{number}/plain"], file.attrs[str(number)] = np.arange(9), "text"

    write()
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(0, (tmp_path / "a.h5").stat().st_size, 997):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(UserError, match=r"a\.h5: cannot be written \(File too large\)"):
                write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert not capfd.readouterr().err
    with open_hdf5(tmp_path / "a.h5") as file:
        assert file["5/chunked"][()].sum() == 9 * 99
