"""What fails the check, on real table projects with 3% fraud."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.projects import Project, row, stagewise

SETTINGS = (
    "model.boosting=false",
    "model.width=16",
    "train.max_epochs=2",
    "train.lr=0.02",
    "evaluate.rival=false",
)


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("fraud"), np.random.default_rng(0)
    is_fraud = rng.random(24_000) < 0.03
    frame = pd.DataFrame(rng.normal(1.1 * is_fraud, size=(3, len(is_fraud))).T, columns=list("abc"))
    frame.assign(target=np.where(is_fraud, "yes", "no")).to_csv(folder / "a.csv", index=False)
    project, sets = Project(folder / "project"), (f"--set={it}" for it in SETTINGS)
    project.init = stagewise(
        "init", project.root, "--task=table", "--data", folder / "a.csv", *sets
    )
    project.dvc("repro")
    project.commit()
    return project


@pytest.fixture
def fraud(screened, tmp_path):
    return screened.copy(tmp_path / "project")


def judge(project, main, change=None):
    """Evaluate by another main metric, and with the model's last layer changed."""
    project.set("evaluate.main", main)
    if change:
        contents = torch.load(project.root / "models/model.pt", weights_only=True)
        change(contents["weights"]["heads"], contents["weights"]["biases"])
        torch.save(contents | {"example": None}, project.root / "models/model.pt")
    done = project.run_here("evaluate")
    project.dvc("commit", "--force")
    return done.stderr


def times_zero(heads, _biases):
    heads.zero_()


def overconfident(heads, biases):
    heads *= 1.6
    biases *= 1.6


def test_init_picks_a_metric_that_a_constant_cannot_win_and_says_so(screened):
    assert "of the rows have target 'yes'" in screened.init.stderr
    assert "evaluate.main is average_precision" in screened.init.stderr
    assert screened.json("metrics/schema.json")["main"] == "average_precision"


def test_a_model_times_zero_fails_even_where_accuracy_is_the_main_metric(fraud):
    judge(fraud, "accuracy")
    fraud.commit()
    assert "does not beat its baseline on accuracy" in judge(fraud, "accuracy", times_zero)
    report = fraud.check("--html", fraud.root / "page.html", status=1)
    page = (fraud.root / "page.html").read_text()
    assert [f'"{it} by epoch"' in page for it in ("valid_loss", "valid_log_loss")] == [True, False]
    # Never naming fraud is at least as accurate as a threshold that was chosen to find some.
    assert row(report, "accuracy")[-1] in ("no clear change", "**better**")
    assert report.startswith("### No better than its baseline: `accuracy` is 0.97")
    assert "clearly worse:** `log_loss`, `roc_auc`, `average_precision`" in report
    assert "| `baseline." not in report
    assert "| `loss`" not in report
    in_a_job = stagewise("report", cwd=fraud.root, env={"CI": "true"}).stdout
    assert ["`data row " in text for text in (report, in_a_job)] == [True, False]
    assert "data row" not in page


def test_a_worse_metric_that_still_leads_is_named_and_fails_only_if_it_was_the_main_one(fraud):
    judge(fraud, "log_loss")
    fraud.commit()
    fraud.git("tag", "by_loss")
    judge(fraud, "roc_auc")
    fraud.commit()
    judge(fraud, "roc_auc", overconfident)
    verdict, _, first, *_ = fraud.check().splitlines()
    assert verdict.startswith("### No clear change: `roc_auc`")
    assert first.startswith("- **Clearly worse:**")
    assert "`log_loss`" in first
    verdict = fraud.check("--base", "by_loss", status=1).splitlines()[0]
    assert verdict.startswith("### Worse: `log_loss`")
    assert verdict.endswith("and it was the main metric")


def test_a_loss_that_is_not_finite_names_the_row_and_leaves_the_metrics(fraud):
    rows = np.fromfile(fraud.root / "data/rows/test.f32", "<f4").reshape(-1, 5)
    rows[7, 0] = np.nan
    rows.tofile(fraud.root / "data/rows/test.f32")
    row = pd.read_csv(fraud.root / "data/rows/splits.csv").query("split == 'test'").index[7] + 1
    assert f"error: data row {row} of the table" in fraud.run_here("evaluate", status=2).stderr
    assert fraud.git("status", "--porcelain") == ""
