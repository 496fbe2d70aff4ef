"""The rows of samples.csv for a task of the user's own."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch.utils.data import TensorDataset

from stagewise import Classification, Regression, SampleEvaluation, Task
from stagewise.evaluation.samples import PackedRows, save_samples

INPUTS = torch.linspace(-2, 2, 300).sin().mul(99).cos().reshape(100, 3)
MODEL = torch.nn.Linear(3, 3).requires_grad_(False)


def task_of(base, targets, **methods):
    methods |= {
        "dataset": lambda *_: TensorDataset(INPUTS, targets),
        "build_model": lambda _: MODEL,
    }
    return type("Own", (base,), {"evaluation": None, **methods})(None, {})


def rows_of(evaluation, path):
    save_samples([PackedRows(evaluation, unit) for unit in evaluation.units], path)
    return pd.read_csv(path) if path.exists() else None


def test_classes_have_their_cross_entropy(tmp_path):
    classes = torch.arange(100) % 3
    evaluation = SampleEvaluation(task_of(Classification, classes), MODEL, {})
    rows = rows_of(evaluation, tmp_path / "a.csv")
    chances = MODEL(INPUTS).softmax(1).numpy()
    assert rows.id.tolist() == [f"sample {n}" for n in range(100)]
    assert rows.truth.tolist() == classes.tolist()
    assert rows.prediction.tolist() == chances.argmax(1).tolist()
    assert rows.loss.mean() == pytest.approx(metrics.log_loss(classes, chances), rel=1e-5)
    assert rows.group.isna().all()


def test_a_vector_has_its_mean_error_and_the_users_units_are_the_groups(tmp_path):
    units = {"north": range(70), "south": range(70, 100)}
    evaluation = SampleEvaluation(task_of(Regression, INPUTS.flip(1)), MODEL, {}, units)
    rows = rows_of(evaluation, tmp_path / "a.csv")
    errors = metrics.mean_absolute_error(
        INPUTS.flip(1).T, MODEL(INPUTS).T, multioutput="raw_values"
    )
    assert rows.loss.tolist() == pytest.approx(errors, rel=1e-5)
    assert rows.group.tolist() == 70 * ["north"] + 30 * ["south"]


def test_any_other_task_has_the_loss_of_each_sample(tmp_path):
    task = task_of(Task, torch.arange(100), loss=lambda _, __, it: (it[1].sum(), 2 * len(it[1])))
    rows = rows_of(SampleEvaluation(task, MODEL, {}), tmp_path / "a.csv")
    assert rows.loss.tolist() == [n / 2 for n in range(100)]


def test_a_loss_that_needs_two_samples_costs_only_the_rows(tmp_path, capsys):
    task = task_of(Task, torch.arange(100), loss=lambda _, __, it: (it[1][1] - it[1][0], 1))
    evaluation = SampleEvaluation(task, MODEL, {})
    assert evaluation.score("block_00")["loss_sum"] == 1
    assert rows_of(evaluation, tmp_path / "a.csv") is None
    assert capsys.readouterr().err.count("cannot score each test sample") == 1


def test_an_evaluation_without_the_method_has_no_rows(tmp_path):
    assert rows_of(SimpleNamespace(units=["a"]), tmp_path / "a.csv") is None
