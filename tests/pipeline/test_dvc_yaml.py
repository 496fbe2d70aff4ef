"""Our reader of dvc.yaml against DVC's own, and the checkpoints that rest on it."""

import contextlib
from pathlib import Path

import pytest
from dvc.repo import Repo

from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import stages_around
from stagewise.training.checkpoints import experiment_folder

FILES = {
    "params.yaml": "train: {lr: 1}\nsizes: [3, 4]\nmodels: {a: {file: x}, b: {file: y}}\non: true",
    "more.yaml": "paths: {out: made}\nunused: 1",
    "sub/own.json": '{\n\t"name": "inner"\n}',
    "dvc.yaml": """
vars: [{train: {code: stages}}, "more.yaml:paths"]
stages:
  plain:
    cmd: [a, "b ${train.lr} ${sizes[1]} ${on}"]
    deps: ["${train.code}", "${sizes.0}.txt"]
    outs: [{"${paths.out}/0": {cache: false}}]
  by_word:
    foreach: [u, 2]
    do: {cmd: "c ${item}", metrics: ["${item}.json"]}
  by_key:
    foreach: ${models}
    do: {cmd: "c ${key}", deps: ["${item.file}"]}
  by_place:
    foreach: [{n: 1}, {n: 2}]
    do: {cmd: "c ${item.n}"}
  grid:
    matrix: {size: "${sizes}", model: [{n: p}, {n: q}]}
    cmd: c ${item.size} ${item.model.n}
    outs: ["grid/${key}"]
  below:
    wdir: sub
    vars: [own.json]
    cmd: c
    deps: ["../x", "${name}"]
""",
}


def test_every_stage_is_read_as_dvc_reads_it(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def relative(files):
        return {Path(it.fs_path).relative_to(tmp_path) for it in files}

    with contextlib.chdir(tmp_path), Repo.init(no_scm=True) as repo:
        theirs = {
            it.name: (it.cmd, relative(it.deps), relative(it.outs)) for it in repo.index.stages
        }
    root, stages = stages_around(tmp_path / "sub")
    assert (root, len(theirs)) == (tmp_path, 12)
    assert {name: (it.command, {*it.deps}, {*it.outs}) for name, it in stages.items()} == theirs


@pytest.mark.parametrize(
    ("running", "stage"),
    [
        ("fit", "fit: {cmd: python -m stages.train, deps: [a.txt]}"),
        ("train", "train: {cmd: ./train.sh, deps: ['${data}']}"),
        (
            "fit@a",
            "fit: {foreach: [a, b], do: {cmd: python -m stages.train, deps: ['${item}.txt']}}",
        ),
    ],
)
def test_checkpoints_follow_the_deps_of_whichever_stage_trains(
    tmp_path, monkeypatch, running, stage
):
    monkeypatch.chdir(tmp_path)
    other = "other: {cmd: c, deps: [b.txt]}"
    Path("dvc.yaml").write_text(f"vars: [{{data: a.txt}}]\nstages:\n  {other}\n  {stage}")

    def folder(a, b):
        Path("a.txt").write_text(a)
        Path("b.txt").write_text(b)
        return experiment_folder("checkpoints", {})

    outside_dvc = folder("1", "1")
    monkeypatch.setenv("DVC_STAGE", running)
    assert outside_dvc == folder("1", "1") == folder("1", "2") != folder("2", "1")


def test_a_pipeline_in_which_nothing_trains_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dvc.yaml").write_text("stages: {other: {cmd: c}}")
    with pytest.raises(UserError, match=r"dvc\.yaml: no stage runs stages\.train"):
        experiment_folder("checkpoints", {})
