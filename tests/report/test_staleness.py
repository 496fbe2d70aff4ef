"""What the report calls stale without the data, against `dvc status` with it."""

import contextlib
import re
import shutil

import pytest
from dvc.repo import Repo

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


def clone_of(project, tmp_path):
    project.commit()
    shutil.rmtree(tmp_path / "clone", ignore_errors=True)
    call("git", "clone", project.root, tmp_path / "clone")
    return Project(tmp_path / "clone")


def depend(quiz, *deps):
    quiz.edit("dvc.yaml", "'${convert.source}'", f"'${{convert.source}}', {', '.join(deps)}")


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.mark.parametrize("flags", [r"\${GPU}", "${train}", "${own.py_value}"])
def test_a_variable_in_a_command_hides_no_change(quiz, flags):
    (quiz.root / "own.py").write_text("class own:\n    py_value = 1\n")
    quiz.edit("dvc.yaml", "stages:", "vars: [own.py]\nstages:")
    quiz.edit("dvc.yaml", "py evaluate", f"py evaluate {flags}")
    quiz.dvc("repro", "--no-run-cache")
    assert stale(quiz) == {}
    quiz.set("seed", 1)
    assert stale(quiz) == {"evaluate": "`seed` changed"}


def test_what_a_stage_has_dropped_is_no_change_and_an_edited_output_is(quiz):
    quiz.edit("dvc.yaml", "[quiz_stages.py, data/groups.json]", "[data/groups.json]")
    quiz.edit("dvc.yaml", "[seed, train,", "[train,")
    assert set(stale(quiz)) == quiz.stale() == set()
    (quiz.root / "data/groups.json").write_text("[]")
    assert set(stale(quiz)) == quiz.stale() == {"convert", "evaluate"}


def test_a_frozen_stage_passes_as_in_dvc_and_the_report_says_what_has_not_run(quiz):
    quiz.edit("dvc.yaml", "    params: [seed", "    frozen: true\n    params: [seed")
    quiz.set("train.skill", 0.1)
    report = quiz.check()
    assert quiz.stale() == set()
    assert "`evaluate` is frozen, so the change to `train.skill` has not been run" in report
    assert "**Changed:** no parameter, code or data" in report


def test_a_part_of_a_folder_that_dvc_tracks_is_judged_with_and_without_the_data(quiz, tmp_path):
    write(quiz.root, "raw/used/a", "raw/other/b")
    quiz.dvc("add", "raw")
    depend(quiz, "raw/used")
    quiz.dvc("repro")
    assert stale(clone_of(quiz, tmp_path)) == {}

    write(quiz.root, "raw/other/c")
    quiz.dvc("add", "raw")
    assert set(stale(quiz)) == quiz.stale() == set()
    assert "or else another part of `raw.dvc`" in stale(clone_of(quiz, tmp_path))["convert"]
    write(quiz.root, "raw/used/d")
    assert stale(quiz) == {"convert": "`raw/used` changed"}


def test_a_push_to_a_version_aware_remote_changes_nothing(quiz, tmp_path):
    write(quiz.root, "raw/a", "raw/b/c")
    quiz.dvc("add", "raw")
    depend(quiz, "raw")
    quiz.dvc("repro")
    with contextlib.chdir(quiz.root), Repo() as repo:  # as `dvc push` ends, for such a remote
        for stage in repo.index.stages:
            stage.dump(with_files=True, update_pipeline=False)
    assert "relpath: b/c" in (quiz.root / "raw.dvc").read_text()
    assert "relpath: b/c" in (quiz.root / "dvc.lock").read_text()
    assert set(stale(quiz)) == quiz.stale() == set()
    clone = clone_of(quiz, tmp_path)
    assert stale(clone) == {}
    clone.edit("raw.dvc", "relpath: b/c", "relpath: b/d")
    assert set(stale(clone)) == {"convert"}


@pytest.mark.parametrize("where", ["far", "link", "ignored", "large"])
def test_data_that_git_lacks_is_checked_where_it_is_at_hand(quiz, tmp_path, monkeypatch, where):
    folder = quiz.root / "data/mine" if where == "ignored" else tmp_path / "far"
    write(folder, "a", "b/c")
    (quiz.root / "link").symlink_to(folder)
    depend(quiz, {"link": "link", "ignored": "data/mine"}.get(where, str(folder)))
    if where == "large":
        monkeypatch.setattr("stagewise.report.hashes.QUICK_BYTES", 0)
    quiz.dvc("repro")
    quiz.commit()
    assert stale(quiz) == {}
    (folder / "a").write_text("b")
    assert set(stale(quiz)) == quiz.stale() == {"convert"}
    report = quiz.check("--head", "HEAD", "--base", "main", status=1)
    assert "`HEAD` are stale" in report
    assert "`main` are stale" not in report  # a base is judged as it was
    shutil.rmtree(folder)
    assert stale(quiz) == {}


def test_data_deleted_from_git_is_stale_and_data_that_git_ignores_is_not(quiz, tmp_path):
    write(quiz.root, "raw/README", "raw/a", "raw/b.h5")
    (quiz.root / ".gitignore").write_text("/data/\n*.h5\n")
    depend(quiz, "raw")
    quiz.dvc("repro")
    assert stale(clone_of(quiz, tmp_path)) == {}
    quiz.git("rm", "raw/a")
    assert set(stale(clone_of(quiz, tmp_path))) == {"convert"}


def test_a_notebooks_checkpoints_count_for_neither_dvc_nor_git(project, tmp_path):
    write(project.root, "stages/xpoint/.ipynb_checkpoints/task-checkpoint.py", "stages/.a.py.swp")
    assert set(stale(project)) == project.stale() == set()
    assert "ipynb" not in project.git("status", "--porcelain")


def test_a_report_starts_as_many_git_processes_for_many_files_as_for_few(quiz, tmp_path):
    def processes():
        trace = tmp_path / f"trace{len(list(quiz.root.glob('raw/*')))}"
        quiz.dvc("commit", "--force")
        quiz.commit()
        stagewise(
            "report", "--check", "--head", "HEAD", cwd=quiz.root, env={"GIT_TRACE": str(trace)}
        )
        return trace.read_text().count("built-in:")

    depend(quiz, "raw")
    write(quiz.root, "raw/0")
    few = processes()
    write(quiz.root, *(f"raw/{number}" for number in range(200)))
    assert 0 < processes() == few
