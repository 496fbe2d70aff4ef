"""The table pipeline with real dvc, against scikit-learn's metrics of what `predict` says."""

import io
import re
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from stagewise.core.console import UserError
from stagewise.tasks.table import scoring
from stagewise.tasks.table.evaluation import importances
from stagewise.tasks.table.objectives import CANDIDATES, Batches, Numbers, choose_threshold
from stagewise.tasks.table.rival import TableRival
from stagewise.tasks.table.rows import input_places
from tests.projects import REPO, refusal, stagewise


def predict(project, *arguments):
    done = stagewise("predict", "models/model.pt", *arguments, cwd=project.root)
    return pd.read_csv(io.StringIO(done.stdout))


def by_split(project, names=("train", "test")):
    said = predict(project, "data/simulated.csv")
    splits = pd.read_csv(project.root / "data/rows/splits.csv", index_col="line").split
    return [said.loc[splits.index[splits == split] - 2] for split in names]


def test_the_metrics_of_classes_are_scikit_learns(trained):
    project = trained("table")
    (train, test), reported = by_split(project), project.json("metrics/eval.json")
    constant = DummyClassifier().fit(train, train.target)
    for own, said, chances in (
        (reported, test.prediction, test.filter(like="probability_")),
        (reported["baseline"], constant.predict(test), constant.predict_proba(test)),
    ):
        assert [own["accuracy"], own["macro_f1"], own["log_loss"]] == pytest.approx(
            [
                metrics.accuracy_score(test.target, said),
                metrics.f1_score(test.target, said, average="macro"),
                metrics.log_loss(test.target, chances),
            ],
            abs=1e-4,
        )
    assert reported["accuracy"] > 0.8 > 0.65 > reported["baseline"]["accuracy"]
    pictures = {path.stem for path in project.root.glob("metrics/plots/*.png")}
    assert pictures == {"confusion", "roc", "precision_recall", "calibration", "importance"}

    assert reported["positive"]["class"] == "leaves"
    leaves, chances = test.target == "leaves", test.probability_leaves
    assert [reported["roc_auc"], reported["average_precision"]] == pytest.approx(
        [metrics.roc_auc_score(leaves, chances), metrics.average_precision_score(leaves, chances)],
        abs=1e-5,
    )
    assert reported["baseline"]["average_precision"] == pytest.approx(leaves.mean(), abs=1e-5)
    expected = metrics.precision_recall_fscore_support(test.target, test.prediction)[:2]
    shown = [[reported[it][n] for it in ("positive", "negative")] for n in ("precision", "recall")]
    assert np.allclose(shown, expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "decimals", "within"), [(300, 1, 1e-12), (60_000, 6, 1e-4)])
def test_areas_from_counts_are_scikit_learns_with_ties_and_many_rows(rows, decimals, within):
    rng = np.random.default_rng(0)
    true = rng.random(rows) < 0.4
    scores = rng.normal(true).round(decimals)
    marks, parts = scoring.marks_of(scores[true]), np.array_split(np.arange(rows), 5)
    first, *others = (scoring.count_ranks(scores[it], true[it], marks) for it in parts)
    for ranks, own in (
        (first + sum(others), slice(None)),
        (sum(others), slice(len(parts[0]), None)),
    ):
        expected = [
            it(true[own], scores[own])
            for it in (metrics.roc_auc_score, metrics.average_precision_score)
        ]
        found = scoring.roc_auc(ranks), scoring.average_precision(ranks)
        assert found == pytest.approx(expected, abs=within)


def test_the_threshold_is_the_best_on_validation_and_predict_takes_another(trained):
    project = trained("table")
    (valid,), chosen = by_split(project, ["valid"]), project.json("metrics/eval.json")["threshold"]
    leaves, chances = valid.target == "leaves", valid.probability_leaves
    assert ((chances >= chosen) == (valid.prediction == "leaves")).all()
    others = [((chances >= it) == leaves).mean() for it in CANDIDATES]
    assert (valid.prediction == valid.target).mean() == max(others)
    said = predict(project, "data/simulated.csv", "--threshold", "0.1")
    assert ((said.probability_leaves >= 0.1) == (said.prediction == "leaves")).all()
    assert (said.prediction == "leaves").mean() > (valid.prediction == "leaves").mean() + 0.1


def test_with_a_rare_class_the_threshold_is_for_its_f1():
    rng = np.random.default_rng(0)
    true = rng.random(3000) < 0.03
    logits = np.column_stack([np.zeros(3000), 1.5 * rng.normal(1.5 * true) - 4.6])
    target = {"classes": ["no", "yes"], "shares": [0.97, 0.03]}
    chosen = choose_threshold("auto", target, torch.tensor(logits), torch.tensor(true))
    chances = 1 / (1 + np.exp(-logits[:, 1]))
    precision, recall, _ = metrics.precision_recall_curve(true, chances)
    best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert metrics.f1_score(true, chances >= chosen) == pytest.approx(best, abs=0.01)
    assert chosen < 0.4


@pytest.mark.parametrize("columns", [6, 300])
def test_importance_finds_the_columns_that_an_answer_depends_on(converted, tmp_path, columns):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(700, columns))).add_prefix("x")
    done = converted(frame.assign(target=2 * frame.x4 + frame.x1 * frame.x2 + frame.x5 / 2))
    target = done.manifest["target"]

    def answerer(x):
        return ((2 * x[:, 4] + x[:, 1] * x[:, 2]) / target["scale"]).double()[:, None]

    valid, places = Batches(tmp_path / "data/rows", "valid"), input_places(done.manifest["columns"])
    rises = importances(answerer, Numbers(target), valid, places)
    first, second, third, *others = rises
    assert (first, {second, third}) == ("x4", {"x1", "x2"})
    assert not np.any([rises[name] for name in others])


@pytest.mark.parametrize("shape", ["linear", "boosting"])
def test_the_rival_is_the_better_of_two_methods(converted, tmp_path, monkeypatch, shape):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 4)), columns=list("abcd"))
    clean = frame.sum(axis=1) if shape == "linear" else 2.0 * (frame.a * frame.b > 0)
    done = converted(frame.assign(target=clean + rng.normal(0, 0.3, 1500)))
    monkeypatch.chdir(tmp_path)
    rival = TableRival(done.manifest, "auto", {"all": list(range(len(done.rows["test"])))}, [])
    assert rival.fit()["method"].startswith(shape)
    rmse = Numbers(done.manifest["target"]).metrics("")["rmse"].of(rival.score("all"))
    assert rmse == pytest.approx(0.33, abs=0.08)


def test_the_rival_is_not_refitted_for_another_model_and_can_be_switched_off(trained, tmp_path):
    first = trained("table")
    assert "its rival on accuracy" in first.first_run.stderr
    project = first.copy(tmp_path / "project")
    project.configure(model={"network": "mlp"}, train={"max_steps": 3})
    project.run_here("train")
    said = project.run_here("evaluate").stderr
    assert "fitting the rival" not in said
    assert "is behind its rival" in said
    assert project.json("metrics/eval.json")["rival"] == first.json("metrics/eval.json")["rival"]
    project.set("evaluate.rival", False)
    assert "rival" not in project.run_here("evaluate").stderr


@pytest.mark.slow
def test_the_metrics_of_numbers_are_scikit_learns(trained, tmp_path):
    project = trained("table").copy(tmp_path / "project")
    project.set("convert.target", "bill")
    assert "rows with no bill" in project.dvc("repro").stderr
    (train, test), reported = by_split(project), project.json("metrics/eval.json")
    constant = np.full(len(test), train.bill.mean())
    oracles = metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    for own, said in ((reported, test.prediction), (reported["baseline"], constant)):
        expected = [oracle(test.bill, said) for oracle in oracles]
        assert [own["rmse"], own["mae"], own["r2"]] == pytest.approx(expected, abs=1e-4)
    assert stagewise("report", cwd=project.root).stdout.startswith("### Different test data")


@pytest.fixture
def with_own_network(trained, tmp_path):
    """A project whose task.py is the example of docs/table.md."""
    project = trained("table").copy(tmp_path / "project")
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (REPO / "docs/table.md").read_text())
    (project.root / "stages/table/task.py").write_text(example)
    project.set("evaluate.rival", False)
    return project


@pytest.mark.parametrize("target", ["target", "calls", "age"], ids=["two", "many", "number"])
def test_a_projects_own_network_trains_evaluates_and_predicts(with_own_network, tmp_path, target):
    project = with_own_network
    project.set("convert.target", target)
    for stage in ("table.convert", "train", "evaluate"):
        project.run_here(stage)
    model = project.root / "models/model.pt"
    assert "layers.0.weight" in torch.load(model)["weights"]

    (test,), reported = by_split(project, ["test"]), project.json("metrics/eval.json")
    if target == "age":
        expected = metrics.root_mean_squared_error(test.age, test.prediction)
        assert reported["rmse"] == pytest.approx(expected, abs=1e-4)
    else:
        expected = metrics.accuracy_score(test[target], test.prediction)
        assert reported["accuracy"] == pytest.approx(expected, abs=1e-4)
    if target == "target":
        assert reported["accuracy"] > reported["baseline"]["accuracy"] + 0.1
    rows = project.root / "data/simulated.csv"
    assert "give --project" in refusal("predict", model, rows, cwd=tmp_path)


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_network_with_the_wrong_number_of_outputs_is_refused(with_own_network, outputs):
    with_own_network.edit("stages/table/task.py", "self.outputs,", f"{outputs},")
    said = with_own_network.run_here("train", status=2).stderr
    assert re.search(rf"gives the shape \[\d+, {outputs}\], and target needs \[\d+, 2\]", said)


def test_a_row_whose_loss_is_not_finite_is_named_with_its_file(converted, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(130, 2)), columns=["x", "target"])
    (tmp_path / "own").mkdir()
    frame[:100].to_csv(tmp_path / "own/train.csv", index=False)
    frame[100:].to_csv(tmp_path / "own/test.csv", index=False)
    objective = Numbers(converted("own").manifest["target"])

    def diverged_at_the_third(inputs):
        return torch.zeros(len(inputs), 1).index_fill(0, torch.tensor([2]), torch.inf)

    test = Batches(tmp_path / "data/rows", "test")
    with chdir(tmp_path), pytest.raises(UserError, match=r"test\.csv, data row 3 of the table"):
        scoring.Scorer(diverged_at_the_third, objective, test).score(range(30))


def test_an_edit_reruns_only_the_stages_that_it_can_change(trained):
    stages_of = {}
    for fingerprint in trained("table").root.glob("fingerprints/*.txt"):
        for name in re.findall(r"tasks/table/(\S+)\.py", fingerprint.read_text()):
            stages_of.setdefault(name, set()).add(fingerprint.stem)
    assert stages_of["simulate"] == {"simulate"}
    assert stages_of["convert"] == stages_of["ingest/leaks"] == {"convert"}
    assert stages_of["networks"] == {"train", "evaluate"}
    assert stages_of["evaluation"] == {"evaluate"}
    assert not stages_of.keys() & {"predict", "spec"}


def test_predict_answers_every_row_of_a_table_in_another_shape(trained, tmp_path):
    project = trained("table")
    known = pd.read_csv(project.root / "data/simulated.csv", parse_dates=["joined"])[:30]
    known.loc[0, "plan"], known.loc[1, ["joined", "age", "plan", "bill", "calls"]] = "new", None
    known.to_parquet(tmp_path / "a.parquet")
    other = known.drop(columns="target").iloc[:, ::-1].rename(columns=str.title)
    other.to_csv(tmp_path / "b.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    said = predict(project, tmp_path / "a.parquet", tmp_path / "b.csv", "--dates=day_first")
    assert said.id[:30].tolist() == said.Id[30:].tolist() == known.id.tolist()
    chances = said.probability_stays.to_numpy()
    assert np.isfinite(chances).all()
    assert np.allclose(chances[:30], chances[30:], atol=1e-5)

    (tmp_path / "few.jsonl").write_text(
        '{"joined": null, "age": 30, "plan": "basic", "bill": null, "calls": null}'
    )
    (tmp_path / "gaps.csv").write_text("id,joined,age,plan,bill,calls\n,,,,,\nTotal,,1.125,,,\n")
    assert len(predict(project, tmp_path / "few.jsonl", tmp_path / "gaps.csv")) == 3

    known.drop(columns="age").to_csv(tmp_path / "c.csv")
    message = refusal("predict", "models/model.pt", tmp_path / "c.csv", cwd=project.root)
    assert "c.csv: has no column 'age'" in message


def test_a_row_gets_the_same_digits_alone_as_among_others(trained, tmp_path):
    project = trained("table")
    header, *lines = (project.root / "data/simulated.csv").read_text().splitlines()
    for number in range(5):
        (tmp_path / f"{number}.csv").write_text(f"{header}\n{lines[number]}\n")
    said = predict(project, *sorted(tmp_path.glob("?.csv")), "data/simulated.csv")
    assert said.probability_stays[:5].tolist() == said.probability_stays[5:10].tolist()
