"""No sample, and no sample's name, reaches git or a report. MARK stands for what is private."""

import json
import shutil
from base64 import b64encode

import h5py
import numpy as np
import pandas as pd
import pytest
from dvc.repo import Repo

from stagewise.evaluation.privacy import load_disclosure
from stagewise.report.results import read_results
from stagewise.report.revision import working_tree
from tests.fields import save_islands
from tests.guide import TASK
from tests.projects import REPO, SMALL, Project, refusal, stages_run, stagewise, table
from tests.scaffold.copies import copied_project

MARK = "quokka"
PRIVATE = "samples.csv", "unit_names.csv"
RELEASED = REPO / "tests/released/0.5.0"
QUICK = ["train.max_steps=2", "runtime.workers=0", "evaluate.rival=false"]
DRAWING = """
from stagewise import SampleEvaluation, mean_of


class Drawing(SampleEvaluation):
    def draw(self, totals, folder):
        (folder / "quokka_3.png").write_bytes(b"a picture of quokka 3")


class Own(Blank):
    def evaluation(self, model):
        units = {f"quokka_{n}": range(50 * n, 50 * n + 50) for n in range(8)}
        return Drawing(self, model, {"mae": mean_of("score", "lower")}, units)


TASK = Own
"""


def mark_pictures(simulated, own):
    for path in simulated.rglob("*.png"):
        number = int(path.stem)
        target = own / path.parent.name / f"{MARK}_ward" / f"{MARK}{number // 2}_{number}.png"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return {"convert.source": str(own), "patchify.group": r"[a-z]+\d+"}


def mark_frames(simulated, own):
    for path in simulated.glob("*/*"):
        (folder := own / f"{MARK}_{path.parent.name}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{MARK}_{path.name}")
    return {"convert.source": str(own)}


def mark_trajectories(simulated, own):
    shutil.copytree(simulated, own)
    for path in own.glob("*.npz"):
        with np.load(path, allow_pickle=True) as stored:
            renamed = {f"{MARK}_{path.stem}_{name}": stored[name] for name in stored}
        np.savez(path, **renamed)
    return {"convert.source": str(own)}


def mark_rows(_simulated, own):
    rng, numbers = np.random.default_rng(0), np.arange(300)
    dose = rng.normal(size=300)
    rows = {
        "id": [f"{MARK}-{n}" for n in numbers],
        "patient": [f"{MARK} {n // 5}" for n in numbers],
        "remark": [f"{MARK} was seen on visit {n}" for n in numbers],
        "ward": rng.choice(["north", "south"], 300),
        "dose": dose,
        "target": dose + rng.normal(size=300),
    }
    own.mkdir()
    pd.DataFrame(rows).to_csv(own / f"{MARK}.csv", index=False)
    return {"convert.source": str(own), "convert.group": "patient"}


def mark_documents(simulated, own):
    articles = json.loads(simulated.read_text())["articles"]
    for article in articles:
        article.update(pmid=MARK + article["pmid"], title=f"{MARK} {article['title']}")
    own.mkdir()
    (own / f"{MARK}.json").write_text(json.dumps(articles))
    return {"convert.source": str(own)}


# By task: how its synthetic data become the user's, its charts, and its pictures of samples.
TASKS = {
    "masks": (mark_pictures, {"confusion.csv", "confusion.png"}, {"cases.png"}),
    "table": (mark_rows, {"importance.png"}, {"predictions.png"}),
    "tags": (mark_documents, {"labels.png", "labels.csv"}, set()),
    "particles": (mark_trajectories, {"error.png", "physics.png"}, {"rollout.gif"}),
    "xpoint": (
        mark_frames,
        {"precision_recall.png", "precision_recall.csv", "reliability.png"},
        {"frame.png"},
    ),
}


def names_in(project, folder):
    return {path.name for path in (project.root / folder).iterdir()}


def page_of(project, *arguments):
    done = stagewise("report", "--html", "report.html", *arguments, cwd=project.root)
    return done.stdout + (project.root / "report.html").read_text()


def is_in(page, picture):
    return b64encode(picture.read_bytes()).decode() in page


def marked_files(project):
    """Those that git has, in their names or their bytes."""
    names = project.git("ls-files").splitlines()
    contents = {name: name.encode() + (project.root / name).read_bytes() for name in names}
    return {name for name in names if MARK.encode() in contents[name].lower()}


def synthetic_project(task, root):
    settings = [*SMALL[task], *(QUICK[:2] if task == "particles" else QUICK)]
    stagewise("init", root, "--task", task, *(f"--set={setting}" for setting in settings))
    return Project(root)


@pytest.mark.parametrize(
    ("name", "with_dvc"),
    [
        pytest.param("masks", False, marks=pytest.mark.slow),
        *(pytest.param(name, True, marks=pytest.mark.acceptance) for name in TASKS),
    ],
)
def test_a_synthetic_project_is_private_once_it_reads_the_users_data(name, with_dvc, tmp_path):
    project, (mark, charts, samples) = synthetic_project(name, tmp_path / "project"), TASKS[name]
    project.run_here(f"{name}.simulate")
    for key, value in mark(next(project.root.glob("data/simulated*")), tmp_path / "own").items():
        project.set(key, value)
    if with_dvc:
        said = project.dvc("repro").stderr
    else:
        for stage in (f"{name}.convert", f"{name}.patchify", "train", "evaluate"):
            said = project.run_here(stage).stderr
    project.commit()

    assert "→ metrics/private" in said.removesuffix("folds: none\n").splitlines()[-1]
    assert names_in(project, "metrics/plots") == charts
    assert names_in(project, "metrics/private") == {*samples, *PRIVATE}
    assert "metrics/private" not in project.git("ls-files")
    assert not marked_files(project)
    assert MARK.encode() not in (project.root / "models/model.pt").read_bytes()
    page = page_of(project)
    assert MARK not in page
    assert not any(is_in(page, project.root / "metrics/private" / sample) for sample in samples)
    assert all(is_in(page, path) for path in project.root.glob("metrics/plots/*.png"))

    hidden = table((project.root / "metrics/units.csv").read_text())
    key = table((project.root / "metrics/private/unit_names.csv").read_text())
    project.set("evaluate.examples", True)
    project.run_here("evaluate")
    project.commit()
    assert names_in(project, "metrics/plots") >= samples
    assert "samples.csv" not in project.git("ls-files")
    assert MARK in (project.root / "metrics/private/samples.csv").read_text()
    named = {row["unit"]: row for row in table((project.root / "metrics/units.csv").read_text())}
    real = {row["unit"]: row["name"] for row in key}
    assert named == {real[row["unit"]]: row | {"unit": real[row["unit"]]} for row in hidden}
    assert bool(marked_files(project)) == (name not in ("table", "tags"))  # whose units are parts


@pytest.mark.slow
def test_hidden_units_pair_with_named_ones_and_dvc_restores_either(trained, tmp_path):
    project = trained("table").copy(tmp_path / "project")
    project.set("evaluate.examples", False)
    assert stages_run(project.dvc("repro")) == ["evaluate"]
    assert table((project.root / "metrics/units.csv").read_text())[0]["unit"] == "unit_00"
    report = project.check()
    assert "Both sides have the same model" in report
    assert "scoring changed" not in report
    assert "metrics/private" not in project.git("status", "--porcelain")
    project.set("evaluate.examples", "auto")
    assert stages_run(project.dvc("repro")) == []
    assert project.git("status", "--porcelain", "metrics") == ""


def test_hidden_units_pair_with_those_of_a_release_but_not_with_other_units(tmp_path):
    stagewise("init", tmp_path / "project", "--task", "masks")
    project = Project(shutil.copytree(RELEASED / "masks", tmp_path / "project", dirs_exist_ok=True))
    released = read_results(working_tree(project.root))
    project.set("evaluate.examples", False)
    project.set("evaluate.rival", False)
    project.run_here("evaluate")
    hidden = read_results(working_tree(project.root))
    assert "\n000," in (RELEASED / "masks/metrics/units.csv").read_text()
    assert "\nunit_00," in (project.root / "metrics/units.csv").read_text()
    assert hidden.same_test_data(released)
    assert hidden.counts["hits_0"].tolist() == released.counts["hits_0"].tolist()

    project.edit("data/split.csv", "000,test,000", "000,test,999")
    project.run_here("evaluate")
    assert not read_results(working_tree(project.root)).same_test_data(hidden)


def test_only_data_that_simulate_wrote_count_as_synthetic(project, monkeypatch):
    monkeypatch.chdir(project.root)
    assert load_disclosure() == "synthetic"
    project.set("convert.source", "data/mine")
    assert load_disclosure() == "hidden"
    assert "evaluate" in project.stale()

    # As after `dvc repro --single-item evaluate`, where the stored frames are still the user's.
    project.set("convert.source", "data/simulated")
    project.edit("dvc.lock", "        source: data/simulated\n", "        source: data/mine\n")
    assert load_disclosure() == "hidden"


def test_the_rules_that_init_writes_name_no_run_and_still_show_dvc_only_the_frames(tmp_path):
    frames = set()
    for run in (f"{MARK}17", f"{MARK}18"):
        with np.load(save_islands(tmp_path / "islands.npz")) as arrays:
            field = dict(arrays)
        contents = {
            f"{run}/mesh/{MARK}_1.h5": field,
            f"{run}/ions/{MARK}_1.h5": {"weight": [1.0]},
            f"{run}/{MARK}_energy_1.h5": {"weight": [1.0]},
            f"{run}/more/flds.{MARK}.001": field,
            f"{run}/more/prtl.{MARK}.001": {"weight": [1.0]},
        }
        for name, arrays in contents.items():
            (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(tmp_path / "own" / name, "w") as file:
                file.update(arrays)
        frames |= {name for name in contents if contents[name] is field}
    stagewise("init", tmp_path / "project", "--data", tmp_path / "own")
    rules = (tmp_path / "project/.dvcignore").read_text()
    assert MARK not in rules
    assert "17" not in rules
    with Repo(str(tmp_path / "project")) as repo:
        source = str(tmp_path / "project/data/source")
        seen = {path.removeprefix(f"{source}/") for path in repo.dvcignore.find(repo.fs, source)}
    assert seen == frames


@pytest.mark.parametrize("head", ["synthetic", "shown"])
def test_the_page_shows_an_old_commits_pictures_only_if_the_head_opts_in(quiz, head):
    (picture := quiz.root / f"metrics/plots/{MARK}.png").parent.mkdir()
    picture.write_bytes(content := b"a picture of a patient")
    quiz.commit()
    picture.unlink()
    samples = f'"samples": [{{"disclosure": "{head}"}}], "main":'
    quiz.edit("quiz_stages.py", '"main":', samples)
    quiz.dvc("repro")
    page = page_of(quiz)
    assert (MARK in page) == (b64encode(content).decode() in page) == (head == "shown")


@pytest.mark.acceptance
def test_a_task_of_the_users_own_is_private_after_an_upgrade(tmp_path):
    project = copied_project("0.5.0", tmp_path / "project", "blank")
    project.edit(TASK, "TASK = Blank\n", DRAWING)
    project.edit(
        "dvc.yaml", "horizontal}\n", "horizontal}\n      - metrics/plots: {cache: false}\n"
    )
    project.set("train.max_steps", 2)
    (old := project.root / f"metrics/plots/{MARK}_1.png").parent.mkdir(parents=True)
    old.write_bytes(b"an old picture")
    project.commit()
    (project.root / "metrics/private").mkdir()
    assert "metrics/private: evaluate would replace it" in refusal("upgrade", cwd=project.root)
    (project.root / "metrics/private").rmdir()
    assert "Git's history still has the old" in stagewise("upgrade", cwd=project.root).stderr

    assert "WARNING" not in project.dvc("repro").stderr
    assert MARK not in page_of(project)
    project.commit()
    assert marked_files(project) == {TASK}
    assert names_in(project, "metrics/private") == {f"{MARK}_3.png", *PRIVATE}
    assert project.check().startswith("### No clear change")
    assert '"errors"' not in project.dvc("plots", "show", "--json").stdout
