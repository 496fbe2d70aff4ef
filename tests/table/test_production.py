"""Answers that can be relied on: extreme rows, trends, trees, bounds, strange rows and Parquet."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import stagewise as library
from stagewise.core.console import Question
from stagewise.tasks.table.boosting import DEPTH, SHARES, Trees, as_tensors, choose_share
from stagewise.tasks.table.conformal import Bounds, interval
from stagewise.tasks.table.trends import find_trends
from tests.projects import Project, refusal, stagewise

MODEL = "models/model.pt"


def houses(count, seed=0):
    """Skewed prices that multiply their causes, with an error that grows with them."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(0.35 * rng.normal(size=(count, 1)) + 0.2 * rng.normal(size=(count, 4)))
    frame = pd.DataFrame(100 * sizes, columns=["area", "cellar", "plot", "garage"]).round(1)
    frame["latitude"], frame["longitude"] = rng.uniform([32, -124], [42, -114], (count, 2)).T
    frame["town"] = rng.choice(["north", "south"], count)
    price = sizes.prod(axis=1) ** 0.5 * np.where(frame.town == "north", 1.5, 1)
    return frame.assign(target=(1e5 * price * rng.lognormal(0, 0.2, count)).round())


def trained_on(frame, folder, **settings):
    frame.to_csv(folder / "a.csv", index=False)
    project = Project(folder / "project")
    stagewise("init", project.root, "--task=table", "--data", folder / "a.csv")
    small = {"model.width": 32, "model.members": 2, "train.max_epochs": 10, "evaluate.rival": False}
    for key, value in (small | settings).items():
        project.set(key, value)
    project.said = "".join(
        project.run_here(it).stderr for it in ("table.convert", "train", "evaluate")
    )
    project.model = library.load(project.root / MODEL)
    project.splits = pd.read_csv(project.root / "data/rows/splits.csv").split
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return trained_on(houses(4000), tmp_path_factory.mktemp("houses"))


def test_no_extreme_row_gets_a_price_beyond_those_of_train(project):
    rows = houses(40, seed=1)
    rows.iloc[:20, :4] *= np.geomspace(3, 1e9, 20)[:, None]
    rows.iloc[:5, :4] *= -1
    said = project.model.predict(rows).prediction
    known = houses(4000).target[project.splits == "train"]
    assert said.between(known.min() - 1, known.max() + 1).all()


def test_a_straight_trend_goes_on_beyond_train_but_not_without_end(tmp_path):
    def with_target(frame):
        return frame.assign(target=3 * frame.x + 4 * np.sin(3 * frame.z))

    rng = np.random.default_rng(0)
    frame = with_target(pd.DataFrame(rng.uniform(0, 10, (1500, 2)), columns=["x", "z"]))
    model = trained_on(frame, tmp_path).model
    new = with_target(pd.DataFrame({"x": [-4, 5, 12, 15, 20, 1e6], "z": 4.0}))
    *near, far = model.predict(new).prediction
    assert near == pytest.approx(new.target[:-1].tolist(), abs=1.5)
    assert 60 < far < 100


def test_only_straight_and_strong_inputs_are_trends():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (3000, 5))
    x[:, 4] = x[:, 0]  # of which one is enough
    y = 2 * x[:, 0] + np.exp(x[:, 1]) + 0.05 * x[:, 2] + rng.normal(0, 0.5, 3000)
    places, ((_, slope, *_),) = find_trends(torch.tensor(x), torch.tensor(y))
    assert places in ([0], [4])
    assert slope == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("classes", [[], [0, 1], [0, 1, 2], [0, 2, 3], [1, 3]], ids=str)
def test_the_trees_as_tensors_answer_as_scikit_learn_does(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3)).round(1).astype(np.float32)
    y = x[:, 0] * x[:, 1] + x[:, 2]
    kind, outputs = HistGradientBoostingRegressor, max(classes, default=0) + 1
    if classes:
        kind, y = HistGradientBoostingClassifier, np.take(classes, y.astype(int), mode="wrap")
    fitted = kind(max_iter=8, max_depth=DEPTH, early_stopping=True).fit(x, y, X_val=x, y_val=y)
    no_categories = {"means": torch.zeros(0, 1), "first_codes": torch.zeros(0, dtype=torch.long)}
    said = Trees(as_tensors(fitted, outputs) | no_categories)(torch.tensor(x))
    if classes:
        assert np.allclose(said.softmax(dim=1)[:, classes], fitted.predict_proba(x), atol=1e-5)
    else:
        assert np.allclose(said[:, 0], fitted.predict(x), atol=1e-5)


@pytest.mark.parametrize(("noises", "share"), [((1, 1), 0.5), ((0.01, 1), 0), ((1, 0.01), 1)])
def test_the_trees_get_half_unless_validation_is_clear(noises, share):
    network, trees = np.random.default_rng(0).normal(size=(2, 500)) * np.array(noises)[:, None]
    losses = np.array([((1 - it) * network + it * trees) ** 2 for it in SHARES])
    assert choose_share(losses) == share


def test_the_bounds_hold_their_share_of_cheap_and_of_dear_rows(project):
    said = project.model.predict(houses(6000, seed=2), interval=0.9)
    is_inside = said.target.between(said.lower, said.upper)
    thirds = pd.qcut(said.prediction, 3)
    assert is_inside.groupby(thirds).mean().tolist() == pytest.approx([0.9] * 3, abs=0.04)
    cheap, _, dear = (said.upper - said.lower).groupby(thirds).mean()
    assert dear > 2 * cheap

    test = project.model.predict(houses(4000)[project.splits == "test"], interval=0.9)
    expected = test.target.between(test.lower, test.upper).mean(), (test.upper - test.lower).mean()
    reported = project.json("metrics/eval.json")["interval"]
    assert (reported["coverage"], reported["width"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("rows", [19, 39, 100])
def test_bounds_from_few_rows_hold_on_average(rows):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        bounds = Bounds.fit(np.zeros(rows), rng.exponential(size=rows))
        (lower,), (upper,) = interval(bounds, {"mean": 0, "scale": 1}, np.zeros(1), 0.9)
        covered.append(np.exp(-lower) - np.exp(-upper))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.006)


def test_an_interval_that_cannot_be_given_is_refused(project, trained):
    with pytest.raises(library.Error, match=r"needs 1,999 validation rows, and this model .* 600"):
        project.model.predict(houses(3), interval=0.999)
    arguments = "predict", MODEL, "data/simulated.csv", "--interval"
    assert "needs a number" in refusal(*arguments, "0.9", cwd=trained("table").root)
    assert "--interval" in refusal(*arguments, "90", cwd=trained("table").root)


def test_the_calibration_error_is_that_of_scikit_learns_curve(trained):
    root = trained("table").root
    is_test = pd.read_csv(root / "data/rows/splits.csv").split == "test"
    test = library.load(root / MODEL).predict(pd.read_csv(root / "data/simulated.csv")[is_test])
    true, promised = calibration_curve(test.target == "leaves", test.probability_leaves, n_bins=10)
    sizes = np.histogram(test.probability_leaves, 10, (0, 1))[0]
    expected = np.average(abs(true - promised), weights=sizes[sizes > 0])
    reported = trained("table").json("metrics/eval.json")["calibration_error"]
    assert reported == pytest.approx(expected, abs=1e-5)


def test_rows_far_outside_are_marked_and_their_columns_named(project, tmp_path):
    rows = houses(30, seed=1)
    rows.loc[3, "area"], rows.loc[7, ["area", "latitude"]], rows.loc[9, "latitude"] = 1e5, -1e4, 43
    rows.to_csv(tmp_path / "new.csv", index=False)
    done = stagewise("predict", MODEL, tmp_path / "new.csv", cwd=project.root)
    marks = pd.read_csv(io.StringIO(done.stdout)).outside.dropna().to_dict()
    assert marks == {3: "area", 7: "area; latitude"}
    assert "2 in area, such as '100000.0', where training had" in done.stderr
    assert project.model.predict(rows[3:4]).outside.tolist() == ["area"]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            {"latitude": -120.0, "longitude": 37.0},
            "every latitude is far .* every longitude is far",
        ),
        ({"area": np.nan}, "area is missing in all 20 rows"),
        ({"town": ""}, "town is missing in all 20 rows"),
    ],
)
def test_a_column_that_is_wholly_outside_or_missing_stops(project, change, told):
    rows = houses(20, seed=1).assign(**change)
    with pytest.raises(library.Error, match=f"(?s){told}.*allow_outside"):
        project.model.predict(rows)
    assert project.model.predict(rows, allow_outside=True).prediction.notna().all()


def test_a_column_that_was_mostly_empty_may_be_wholly_so(tmp_path):
    frame = houses(300).assign(pool=lambda it: it.area.where(it.index % 20 == 0))
    model = trained_on(frame, tmp_path, **{"model.boosting": False}).model
    assert len(model.predict(frame.assign(pool=np.nan))) == 300


def test_parquet_keeps_every_type_and_value(project, tmp_path):
    frame = houses(2500, seed=1).astype({"town": "category", "area": "float32"})
    frame["sold"] = pd.date_range("2020", periods=2500, freq="h", tz="Europe/Paris")
    frame["rooms"] = pd.array([None, 3] * 1250, "Int8")
    frame["fee"], frame["photos"] = Decimal("1.10"), [[b"\xff"]] * 2500
    frame.set_axis(frame.index * 2).to_parquet(tmp_path / "new.parquet", row_group_size=700)
    out = tmp_path / "out.parquet"
    stagewise(
        "predict", MODEL, tmp_path / "new.parquet", "--out", out, "--interval=0.8", cwd=project.root
    )
    given, written = pd.read_parquet(tmp_path / "new.parquet"), pd.read_parquet(out)
    pd.testing.assert_frame_equal(written[given.columns], given)
    assert list(written.columns[-4:]) == ["outside", "prediction", "lower", "upper"]
    assert written.upper.tolist() == pytest.approx(
        project.model.predict(given, interval=0.8).upper.tolist()
    )


def test_parts_and_text_files_become_one_typed_parquet_file(project, tmp_path):
    frame = houses(40, seed=1).assign(zip="00501", rooms=3)
    frame.to_parquet(tmp_path / "parts", partition_cols=["town"])
    frame.to_csv(tmp_path / "a.csv", index=False)
    out = tmp_path / "out.parquet"
    stagewise("predict", MODEL, tmp_path / "a.csv", "--out", out, cwd=project.root)
    pd.testing.assert_frame_equal(pd.read_parquet(out)[frame.columns], frame)

    stagewise(
        "predict", MODEL, tmp_path / "parts", tmp_path / "a.csv", "--out", out, cwd=project.root
    )
    written = pd.read_parquet(out)
    expected = project.model.predict(written[frame.columns]).prediction
    assert written.prediction.tolist() == pytest.approx(expected.tolist())
    assert len(written) == 80

    frame.assign(rooms="three").to_parquet(tmp_path / "b.parquet")
    arguments = "predict", MODEL, tmp_path / "a.csv", tmp_path / "b.parquet", "--out", out
    assert "a column has two types" in refusal(*arguments, cwd=project.root)
    assert parquet.read_metadata(out).num_rows == 80


def test_text_files_share_one_type_for_each_column_and_no_code_changes(project, tmp_path):
    ids = [10**17 + 1, 10**17 + 2]
    first = houses(2).assign(note="", key=ids, mixed=[1, 2], code=["1.10", "1.1"], rate=[1, 2])
    second = houses(2).assign(note="new", key="", mixed="x", code="12e45", rate=0.5)
    paths = tmp_path / "a.csv", tmp_path / "b.csv"
    for frame, path in zip((first, second), paths, strict=True):
        frame.to_csv(path, index=False)
    stagewise("predict", MODEL, *paths, "--out", tmp_path / "out.parquet", cwd=project.root)
    assert parquet.read_table(tmp_path / "out.parquet", columns=list(first)[-5:]).to_pydict() == {
        "note": [None, None, "new", "new"],
        "key": [*ids, None, None],
        "mixed": ["1", "2", "x", "x"],
        "code": ["1.10", "1.1", "12e45", "12e45"],
        "rate": [1, 2, 0.5, 0.5],
    }


@pytest.mark.parametrize("suffix", ["xlsx", "json", "parquet"])
def test_text_that_a_typed_file_has_stays_text_beside_categories(project, tmp_path, suffix):
    frame, path = houses(4).assign(flat="12"), tmp_path / f"a.{suffix}"
    getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(path)
    frame.astype({"flat": "category"}).to_parquet(other := tmp_path / "b.parquet")
    stagewise("predict", MODEL, path, other, "--out", tmp_path / "out.parquet", cwd=project.root)
    written = pd.read_parquet(tmp_path / "out.parquet")
    assert (written.flat.tolist(), written.area.tolist()) == (["12"] * 8, [*frame.area] * 2)


def test_later_dates_are_marked_and_answered_but_earlier_ones_stop(tmp_path):
    frame = houses(366).assign(day=pd.date_range("2024", periods=366), year=[2023, 2024] * 183)
    model = trained_on(frame, tmp_path, **{"convert.time": "day", "model.boosting": False}).model
    later = frame[:9].assign(day=pd.Timestamp("2026-03-01"), year=2026)
    assert set(model.predict(later).outside) == {"day; year"}
    with pytest.raises(library.Error, match="every day is far outside"):
        model.predict(later.assign(day=pd.Timestamp("1970-01-20")))


def test_classes_that_are_numbers_stay_numbers_in_parquet(tmp_path):
    frame = houses(300).assign(target=lambda it: (it.target > 1e5).astype(int))
    root = trained_on(frame, tmp_path, **{"model.boosting": False}).root
    stagewise("predict", MODEL, tmp_path / "a.csv", "--out", tmp_path / "a.parquet", cwd=root)
    assert parquet.read_schema(tmp_path / "a.parquet").field("prediction").type == pa.int64()


# Free text


def listings(count, seed=0):
    rng = np.random.default_rng(seed)
    view, size = rng.choice(["sea", "yard", "wall"], count), rng.normal(size=count)
    fill = [" ".join(f"w{word}" for word in row) for row in rng.integers(400, size=(count, 8))]
    target = (
        size + pd.Series(view).map({"sea": 2, "yard": 0, "wall": -2}) + rng.normal(0, 0.3, count)
    )
    return pd.DataFrame({"name": view + " view " + pd.Series(fill), "size": size, "target": target})


def test_free_text_serves_the_model_and_the_rival(tmp_path):
    project = trained_on(listings(1200), tmp_path, **{"evaluate.rival": True})
    metrics = project.json("metrics/eval.json")
    assert max(metrics["rmse"], metrics["rival"]["rmse"]) < 0.5  # and 1.66 without the text
    said = project.model.predict(listings(1200)[project.splits == "test"])
    assert np.sqrt(np.square(said.prediction - said.target).mean()) == pytest.approx(
        metrics["rmse"], rel=1e-4
    )


def test_train_does_not_see_scores_that_were_fitted_to_its_own_answers(converted):
    frame = listings(900)
    frame["target"] += np.random.default_rng(1).normal(0, 4, 900)
    rows = converted(frame).rows
    in_train, in_test = (np.corrcoef(rows[it][:, [0, -2]].T)[0, 1] for it in ("train", "test"))
    assert in_train == pytest.approx(in_test, abs=0.15)


def test_text_that_says_nothing_is_ignored(converted, capsys):
    assert list(converted(listings(600).assign(name=listings(600, seed=1).name)).columns) == [
        "size"
    ]
    assert "text whose words say nothing of the target" in capsys.readouterr().err


def test_text_that_holds_the_answer_is_asked_about(converted):
    frame = listings(600).assign(
        target=lambda it: np.where(it["size"] * np.resize([1, -1], 600) > 0, "lost", "won")
    )
    frame["name"] += " deal " + frame.target
    with pytest.raises(Question, match="name alone gives target away"):
        converted(frame)
    assert "name" in converted(frame, types={"name": "text"}).columns


@pytest.mark.parametrize("dropped", [[], ["size"]])
def test_rows_with_one_text_stay_on_one_side(converted, dropped):
    frame = listings(400)
    frame = pd.concat([frame, frame[:300].assign(size=frame["size"] + 0.01)], ignore_index=True)
    frame = frame.drop(columns=dropped)
    assert pd.Series(converted(frame).splits).groupby(frame.name).nunique().max() == 1


def test_a_table_of_only_text_trains(tmp_path):
    frame = listings(600).assign(target=lambda it: it.name.str.split().str[0])
    project = trained_on(frame.drop(columns="size"), tmp_path)
    assert project.json("metrics/eval.json")["accuracy"] > 0.95
