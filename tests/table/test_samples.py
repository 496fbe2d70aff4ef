"""The rows of samples.csv, and what they are called."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from stagewise.tasks.table.rows import places_in_test, row_name
from tests.projects import Project, stagewise

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=200), "target": RNG.choice(["a", "b"], 200)})


def names_in_test(folder):
    return list(map(row_name, places_in_test(folder / "data/rows")))


def samples_of(project):
    return pd.read_csv(project.root / "metrics/private/samples.csv")


def test_scikit_learn_gets_the_metrics_of_classes_from_the_rows(trained):
    project = trained("table")
    rows, reported = samples_of(project), project.json("metrics/eval.json")
    source = pd.read_csv(project.root / "data/simulated.csv", index_col="id")
    assert rows.truth.tolist() == source.target[rows.id].tolist()
    stays = rows.confidence.where(rows.prediction == "stays", 1 - rows.confidence)
    assert [reported["accuracy"], reported["log_loss"], reported["log_loss"]] == pytest.approx(
        [
            metrics.accuracy_score(rows.truth, rows.prediction),
            metrics.log_loss(rows.truth == "stays", stays),
            rows.loss.mean(),
        ],
        abs=1e-5,
    )


def test_a_numbers_rows_have_the_users_ids_groups_and_values(tmp_path):
    source = ROWS.assign(
        visit_id=[f"=v{n}" for n in range(200)],
        patient=[f"Patient {n // 4}" for n in range(200)],
        target=(1000 * ROWS.x.clip(0)).round(1) + RNG.integers(0, 500, 200),
    )
    source.to_csv(tmp_path / "a.csv", index=False)
    settings = "convert.group=patient", "train.max_steps=2", "evaluate.rival=false"
    arguments = "--task", "table", "--data", tmp_path / "a.csv"
    stagewise("init", tmp_path / "project", *arguments, *(f"--set={it}" for it in settings))
    project = Project(tmp_path / "project")
    for stage in ("table.convert", "train", "evaluate"):
        project.run_here(stage)
    rows = samples_of(project)
    true = source.set_index("'" + source.visit_id).loc[rows.id]  # as no spreadsheet may run it
    assert rows.truth.tolist() == true.target.round(1).tolist()
    assert rows.group.tolist() == true.patient.tolist()
    rmse = project.json("metrics/eval.json")["rmse"]
    assert metrics.root_mean_squared_error(rows.truth, rows.prediction) == pytest.approx(rmse)
    assert rows.loss.mean() ** 0.5 == pytest.approx(rmse)


def test_line_breaks_blank_lines_and_comments_rename_no_row(converted, tmp_path):
    source = ROWS.assign(remark="plain", target=ROWS.target.mask(ROWS.index == 4))
    converted(source)
    plain = names_in_test(tmp_path)
    text = source.to_csv(index=False).replace("plain\n", '"two\nlines"\n\n# checked\n', 1)
    splits = converted(text, types={"remark": "ignored"}).splits
    tested = source.dropna().index[splits == "test"]
    assert names_in_test(tmp_path) == plain == [f"data row {row + 1}" for row in tested]


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"index": range(200), "userId": range(500, 700)}, range(500, 700)),
        ({"index": range(200)}, range(200)),
        ({"id": [1, *range(1, 200)]}, None),
        ({"id": ["", *range(1, 200)]}, None),
        ({"name": [f"n{n}" for n in range(200)]}, None),
    ],
)
def test_only_an_id_that_tells_all_rows_apart_names_them(converted, tmp_path, columns, names):
    tested = np.flatnonzero(converted(ROWS.assign(**columns)).splits == "test")
    expected = [str(names[row]) if names else f"data row {row + 1}" for row in tested]
    assert names_in_test(tmp_path) == expected


def test_each_part_counts_its_own_rows(converted, tmp_path):
    (tmp_path / "own").mkdir()
    ROWS[:30].to_json(tmp_path / "own/test.jsonl", orient="records", lines=True)
    ROWS[30:].to_csv(tmp_path / "own/a_train.csv", index=False)
    converted("own")
    assert names_in_test(tmp_path) == [f"test.jsonl, data row {row}" for row in range(1, 31)]
