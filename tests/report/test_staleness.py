"""What the report calls stale without the data, against `dvc status` with it."""

import re
import shutil

import pytest

from tests.projects import Project, call, stagewise


def stale(project):
    done = stagewise("report", "--check", cwd=project.root, status=None)
    own = "".join(re.findall(r"`working tree` are stale.*", done.stdout))
    assert done.returncode == bool(own), done.stdout + done.stderr
    return dict(re.findall(r"`(\w+)` \((.*?)\)", own))


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


CHANGES = {
    "nothing that counts": lambda root: replace(
        root / "params.yaml", "workers: auto", "workers: 2"
    ),
    "a rate": lambda root: replace(root / "params.yaml", " lr: 0.", " lr: 0.0"),
    "a lost key": lambda root: replace(root / "params.yaml", "  radius: 5.0\n", ""),
    "an edit": lambda root: replace(root / "stages/xpoint/label.py", "import", "import "),
    "a lost module": lambda root: (root / "stages/xpoint/simulate.py").unlink(),
    "a pin": lambda root: replace(root / "requirements.txt", "numpy==", "numpy==1"),
    "a wheel": lambda root: next(root.glob("vendor/*.whl")).write_text("another"),
    "new points": lambda root: (root / "data/points/own.csv").write_text("i,j\n"),
    "a command": lambda root: replace(root / "dvc.yaml", "-m stages.train", "-u -m stages.train"),
    "a dependency": lambda root: replace(root / "dvc.yaml", "- data/patches.h5", "- Makefile"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_stale_stages_are_those_of_dvc_status(project, change):
    CHANGES[change](project.root)
    assert set(stale(project)) == project.stale()


def test_a_new_rate_without_dvc_repro_fails_in_a_clone_that_has_no_data(tiny, tmp_path):
    clone = Project(tmp_path / "clone")
    call("git", "clone", tiny.root, clone.root)
    assert stale(clone) == {}
    clone.set("train.lr", 3e-5)
    assert stale(clone) == {"train": "`train.lr` changed"}
    clone.commit()
    report = stagewise("report", "--check", "--head", "HEAD", cwd=clone.root, status=1).stdout
    assert "Rerun `train` (`train.lr` changed)" in report


def test_a_pipeline_that_was_rerun_only_in_part_is_stale(quiz):
    quiz.set("convert.groups", 11)
    quiz.dvc("repro", "convert")
    assert stale(quiz) == {"evaluate": "`data/groups.json` changed"}


def test_data_that_dvc_tracks_is_judged_by_its_pointer(quiz):
    source = shutil.copy(quiz.root / "questions.txt", quiz.root / "many.txt")
    quiz.dvc("add", "many.txt")
    quiz.rerun({"convert.source": "many.txt"})
    assert stale(quiz) == {}
    source.write_text("300")
    quiz.dvc("add", "many.txt")
    assert stale(quiz) == {"convert": "`many.txt` changed"}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("dvc.yaml", "size: 1", "size: 2"), ("dvc.yaml", "&& true", ""), ("own.yaml", "1", "2")],
)
def test_variables_links_and_other_parameter_files_are_understood(quiz, name, old, new):
    for file, text in {"own.yaml": "k: 1\nn: .nan", "notes/a.txt": "", "notes/a.log": ""}.items():
        (quiz.root / file).parent.mkdir(exist_ok=True)
        (quiz.root / file).write_text(text)
    (quiz.root / ".dvcignore").write_text("*.log")
    (quiz.root / "linked.py").symlink_to("quiz_stages.py")
    for before, after in {
        "stages:": "vars: [{size: 1}]\nstages:",
        "py evaluate": "py evaluate ${size} && true",
        "train, evaluate]": "train, evaluate, {own.yaml: }]",
        "py, data/groups.json": "py, data/groups.json, notes, linked.py",
    }.items():
        replace(quiz.root / "dvc.yaml", before, after)
    quiz.dvc("repro")
    assert stale(quiz) == {}
    replace(quiz.root / name, old, new)
    assert set(stale(quiz)) == quiz.stale() == {"evaluate"}


def test_stages_of_the_users_own_count_only_if_the_metrics_need_them(quiz):
    with (quiz.root / "dvc.yaml").open("a") as pipeline:
        pipeline.write(
            "  extra:\n    foreach: [a, b]\n    do:\n      cmd: cp questions.txt data/${item}\n"
            "      deps: [questions.txt]\n      outs: ['data/${item}']\n"
        )
    assert stale(quiz) == {}
    replace(quiz.root / "dvc.yaml", "py, data/groups.json", "py, data/groups.json, data/a")
    quiz.dvc("repro")
    (quiz.root / "questions.txt").write_text("100")
    report = quiz.check(status=1)
    assert "`extra@a` (`questions.txt` changed)" in report
    assert "extra@b" not in report
