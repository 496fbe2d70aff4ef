"""Whole projects with folds, run by dvc."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import MultiLabelBinarizer

from stagewise import load
from tests.projects import SMALL, Project, row, stagewise
from tests.toy_project import until

pytestmark = pytest.mark.slow
QUICK = "model.width=16", "train.max_epochs=8", "train.lr=0.02"


def started(root, task, *settings, folds=2, data=None):
    options = [f"--set={setting}" for setting in settings] + ["--data", data] * bool(data)
    stagewise("init", root, "--task", task, "--folds", folds, *options)
    return Project(root)


def stages_run(text):
    return re.findall(r"Running stage '([\w@]+)'", text)


def rows_with(target, folder):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("abc")).round(4)
    signal = 2 * rows.a - rows.b + rng.normal(size=400)
    answers = {
        "two classes": np.where(signal > signal.median(), "yes", "no"),
        "three classes": np.array(list("xyz"))[np.digitize(signal, [-1, 2])],
        "numbers": np.exp(signal / 3).round(4),
    }
    rows = rows.assign(target=answers[target])
    rows.to_csv(folder / "rows.csv", index=False)
    return rows


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A table's project, whose first run was killed while its last fold was being tested."""
    folder = tmp_path_factory.mktemp("folds")
    rows = rows_with("two classes", folder)
    project = started(folder / "project", "table", *QUICK, data=folder / "rows.csv")
    log = folder / "log"
    with (
        log.open("w") as stream,
        subprocess.Popen(
            ["dvc", "repro"], cwd=project.root, stdout=stream, stderr=stream, start_new_session=True
        ) as dvc,
    ):
        until(lambda: "Running stage 'fold_evaluate@1'" in log.read_text(), seconds=600)
        os.killpg(dvc.pid, signal.SIGKILL)
    project.rows, project.first, project.second = rows, log.read_text(), project.dvc("repro")
    project.commit()
    return project


@pytest.fixture
def folded(interrupted, tmp_path):
    return interrupted.copy(tmp_path / "project")


class Stored(ClassifierMixin, BaseEstimator):
    """Stands for a training: it takes the model of the one fold whose test it was not given."""

    def __init__(self, root, fold_of_row):
        self.root, self.fold_of_row = root, fold_of_row

    def fit(self, rows, answers):
        (fold,) = set(self.fold_of_row) - set(self.fold_of_row[rows.index])
        self.model_ = load(self.root / f"data/folds/{fold}/model.pt")
        self.classes_ = np.unique(answers)
        return self

    def predict(self, rows):
        return self.model_.predict(rows)["prediction"].to_numpy()

    def predict_proba(self, rows):
        return self.model_.predict(rows).filter(like="probability").to_numpy(float)


def assert_pooled_as_by_scikit_learn(project, rows):
    fold_of_row = np.full(len(rows), -1)
    for path in project.root.glob("data/folds/*/rows/splits.csv"):
        fold_of_row[pd.read_csv(path).split == "test"] = int(path.parts[-3])
    given = Stored(project.root, fold_of_row), rows.drop(columns="target"), rows.target
    true, said = rows.target, cross_val_predict(*given, cv=PredefinedSplit(fold_of_row))
    if true.dtype == float:
        expected = {
            "rmse": metrics.root_mean_squared_error(true, said),
            "mae": metrics.mean_absolute_error(true, said),
            "r2": metrics.r2_score(true, said),
        }
    else:
        sure = cross_val_predict(*given, cv=PredefinedSplit(fold_of_row), method="predict_proba")
        expected = {
            "accuracy": metrics.accuracy_score(true, said),
            "macro_f1": metrics.f1_score(true, said, average="macro"),
            "log_loss": metrics.log_loss(true, sure / sure.sum(axis=1, keepdims=True)),
        }
        if true.nunique() == 2:
            positive = project.json("metrics/eval.json")["positive"]["class"]
            scores = sure[:, sorted(set(true)).index(positive)]
            expected["roc_auc"] = metrics.roc_auc_score(true == positive, scores)
            expected["average_precision"] = metrics.average_precision_score(
                true == positive, scores
            )
    pooled = project.json("metrics/folds.json")
    assert {name: pooled[name] for name in expected} == pytest.approx(expected, abs=2e-4)
    assert expected.keys() <= pooled["rival"].keys() & pooled["baseline"].keys()


def test_the_pooled_metrics_are_those_of_cross_val_predict(interrupted):
    assert_pooled_as_by_scikit_learn(interrupted, interrupted.rows)


@pytest.mark.acceptance
@pytest.mark.parametrize("target", ["numbers", "three classes"])
def test_so_are_those_of_other_targets(tmp_path, target):
    rows = rows_with(target, tmp_path)
    project = started(tmp_path / "project", "table", *QUICK, folds=3, data=tmp_path / "rows.csv")
    project.dvc("repro")
    assert_pooled_as_by_scikit_learn(project, rows)


@pytest.mark.acceptance
def test_tags_are_pooled_by_name_though_each_fold_keeps_others(tmp_path):
    settings = *SMALL["tags"], "simulate.labels=40", "tokenize.max_labels=25"
    project = started(tmp_path / "project", "tags", *settings, folds=3)
    project.dvc("repro")
    true, said, kept = [], [], []
    for folder in project.root.glob("data/folds/[0-9]"):
        documents = pd.read_json(folder / "documents/test.jsonl", lines=True)
        true += documents.labels.tolist()
        said += load(folder / "model.pt").predict(documents.text.tolist()).tags.tolist()
        manifest = json.loads((folder / "tokens/manifest.json").read_text())
        kept.append(frozenset(manifest["vocabulary"]["labels"]))
    assert len(set(kept)) > 1
    marks, pooled = MultiLabelBinarizer().fit(true), project.json("metrics/folds.json")
    for average in ("micro", "macro", "weighted", "samples"):
        *expected, _ = metrics.precision_recall_fscore_support(
            marks.transform(true), marks.transform(said), average=average, zero_division=0
        )
        found = [pooled[average][name] for name in ("precision", "recall", "f1")]
        assert found == pytest.approx(expected, abs=2e-5)


@pytest.mark.acceptance
@pytest.mark.parametrize("task", ["xpoint", "masks", "particles", "blank"])
def test_the_other_tasks_have_pooled_metrics_under_the_names_of_their_own(tmp_path, task):
    project = started(tmp_path / "project", task, *SMALL.get(task, ()))
    project.dvc("repro")
    names = [entry["name"] for entry in project.json("metrics/schema.json")["metrics"]]
    pooled = pd.json_normalize(project.json("metrics/folds.json")).drop(columns="pooled_from")
    assert sorted(pooled) == sorted(names)
    assert "**Judged by 2 folds.**" in project.check(status=None)
    assert stages_run(project.dvc("repro").stdout) == []


def test_a_users_groups_are_whole_in_the_units_and_samples_keep_their_places(tmp_path):
    project = started(tmp_path / "project", "blank", "train.max_epochs=1")
    project.edit("stages/blank/task.py", "range(len(signals))", "[n % 30 for n in range(4000)]")
    project.dvc("repro", "fold_evaluate@0")
    places = pd.read_csv(project.root / "data/folds/0/test/samples.csv").id.str[7:].astype(int)
    units = project.json("data/folds/0/test/counts.json")["units"].values()
    sizes = [unit["scored"] for unit in units]
    assert [len(set(part % 30)) for part in np.split(places.to_numpy(), np.cumsum(sizes)[:-1])] == [
        1
    ] * 15


def test_a_killed_run_repeats_no_finished_stage(interrupted):
    *finished, last = stages_run(interrupted.first)
    assert {"fold_train@0", "fold_train@1", "fold_evaluate@0"} <= set(finished)
    again = stages_run(interrupted.second.stdout)
    assert not set(again) & set(finished)
    assert {last, "folds"} <= set(again)


def test_git_has_only_the_pooled_file_and_a_clone_is_judged_by_it(interrupted, tmp_path):
    tracked = interrupted.git("ls-files").split()
    assert [name for name in tracked if "folds/" in name] == ["data/folds/.gitkeep"]
    interrupted.git("clone", ".", tmp_path / "clone")
    report = Project(tmp_path / "clone").check()
    assert "**Judged by 2 folds.**" in report
    assert float(row(report, "accuracy")[1]) == pytest.approx(
        interrupted.json("metrics/folds.json")["accuracy"], abs=1e-4
    )


def test_only_what_a_change_reaches_is_stale_and_the_models_own_stages_ignore_the_folds(folded):
    folded.set("evaluate.rival", False)
    assert folded.stale() == {"evaluate", "fold_evaluate@0", "fold_evaluate@1"}
    folded.set("evaluate.rival", True)
    folded.set("folds", [])
    assert stages_run(folded.dvc("repro").stdout) == ["folds"]
    assert "Only one side has folds" in folded.check()


def test_a_fold_that_ran_again_after_the_pooling_is_stale_also_without_the_data(folded, tmp_path):
    (folded.root / "data/folds/1/test/counts.json").write_text("{}")
    folded.dvc("commit", "--force", "fold_evaluate@1")
    folded.commit()
    folded.git("clone", ".", tmp_path / "clone")
    assert "Rerun `folds`" in Project(tmp_path / "clone").check(status=1)


def test_a_change_that_only_the_projects_own_model_gets_is_judged_by_its_own_test(folded):
    folded.set("convert.test", 0.8)
    assert stages_run(folded.dvc("repro").stdout).count("fold_train@0") == 0
    report = folded.check(status=None)
    assert "The change did not reach the folds" in report
    assert "**The test data differ.**" in report


def test_a_number_for_the_folds_is_explained(folded):
    folded.set("folds", 5)
    assert "needs a list as its `folds`" in folded.check(status=1)


def test_an_edited_pooled_score_is_corrupt(folded):
    folded.edit("metrics/folds.json", '"accuracy": 0.', '"accuracy": 0.9')
    assert "`metrics/folds.json` does not have the `accuracy`" in folded.check(status=1)


def test_a_task_that_gives_every_fold_the_same_samples_is_stopped(tmp_path):
    project = started(tmp_path / "project", "blank")
    project.edit("stages/blank/task.py", "if self.fold:", "if False:")
    done = project.dvc("repro", "fold_train@0", status=255)
    assert "gives every fold the same samples" in done.stderr


def test_init_offers_folds_for_small_data_only(tmp_path):
    rows = rows_with("numbers", tmp_path)
    rng = np.random.default_rng(0)
    pd.DataFrame(rng.normal(size=(6000, 4)), columns=rows.columns).to_csv(
        tmp_path / "many.csv", index=False
    )
    told = [
        stagewise("init", tmp_path / f"p{n}", "--task=table", "--data", tmp_path / name, *flags)
        for n, (name, *flags) in enumerate([["rows.csv"], ["rows.csv", "--folds=5"], ["many.csv"]])
    ]
    assert ["folds: [0, 1, 2, 3, 4]" in done.stderr for done in told] == [True, False, False]
    assert "with 400 rows" in told[0].stderr
