"""The table pipeline with real dvc, against scikit-learn's metrics of what `predict` says."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from tests.projects import refusal, stagewise


def predict(project, *arguments):
    done = stagewise("predict", "models/model.pt", *arguments, cwd=project.root)
    return pd.read_csv(io.StringIO(done.stdout))


def by_split(project):
    said = predict(project, "data/simulated.csv")
    splits = pd.read_csv(project.root / "data/rows/splits.csv", index_col="line").split
    return [said.loc[splits.index[splits == split] - 2] for split in ("train", "test")]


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
    assert (project.root / "metrics/plots/confusion.png").exists()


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


def test_predict_answers_every_row_of_a_table_in_another_shape(trained, tmp_path):
    project = trained("table")
    known = pd.read_csv(project.root / "data/simulated.csv", parse_dates=["joined"])[:30]
    known.loc[0, "plan"], known.loc[1, ["joined", "age", "plan", "bill", "calls"]] = "new", None
    known.to_parquet(tmp_path / "a.parquet")
    other = known.drop(columns="target").iloc[:, ::-1].rename(columns=str.title)
    other.to_csv(tmp_path / "b.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    said = predict(project, tmp_path / "a.parquet", tmp_path / "b.csv")
    assert said.id[:30].tolist() == said.Id[30:].tolist() == known.id.tolist()
    chances = said.probability_stays.to_numpy()
    assert np.isfinite(chances).all()
    assert np.allclose(chances[:30], chances[30:], atol=1e-5)

    (tmp_path / "few.jsonl").write_text('{"age": 30, "plan": "basic"}')
    (tmp_path / "gaps.csv").write_text("id,joined,age,plan,bill,calls\n,,,,,\nTotal,,1.125,,,\n")
    assert len(predict(project, tmp_path / "few.jsonl", tmp_path / "gaps.csv")) == 3

    known.drop(columns="age").to_csv(tmp_path / "c.csv")
    message = refusal("predict", "models/model.pt", tmp_path / "c.csv", cwd=project.root)
    assert "c.csv: has no column 'age'" in message
