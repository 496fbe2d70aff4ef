"""load and predict on what a notebook holds."""

import doctest
import io
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import stagewise
from tests.fields import box, islands
from tests.projects import REPO, SMALL, Project, stagewise as command
from tests.python.agreeing import assert_agreement


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(project):
    return stagewise.load(project.root / "models/model.pt")


@pytest.mark.parametrize("task", SMALL)
def test_predict_equals_the_command_twice_in_a_row(task, trained, capfd):
    root = trained(task).root
    capfd.readouterr()
    assert_agreement(task, root)
    assert capfd.readouterr() == ("", "")


def test_loading_leaves_the_generators_alone_and_gives_a_network_without_dropout(trained):
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()  # noqa: NPY002

    project, seen = trained("table"), []
    for loads in (False, True):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        model = loads and model_of(project)
        seen.append(draws())
    assert seen[0] == seen[1]
    assert not any(it.training for it in model.module.modules())
    assert torch.is_grad_enabled()


def test_the_callers_default_dtype_changes_nothing_and_stays(trained, request):
    rows = pd.read_csv((project := trained("table")).root / "data/simulated.csv", nrows=20)
    expected = model_of(project).predict(rows)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert model_of(project).predict(rows).equals(expected)
    assert torch.zeros(1).dtype == torch.float64


def test_a_field_may_be_given_in_any_form_and_with_the_commands_options(tiny):
    model, field = model_of(tiny), islands(box())
    bx, by, expected = field["bx"], field["by"], model.predict(field["bx"], field["by"])
    both = xr.Dataset({name: (("x", "y"), field[name]) for name in ("bx", "by")})
    for given in ((bx, by), [bx, by], np.stack([bx, by]), np.stack([bx, by], -1), both):
        pd.testing.assert_frame_equal(model.predict(given), expected)
    pd.testing.assert_frame_equal(model.predict(field["psi"]), model.predict(psi=field["psi"]))
    assert list(model.predict(bx, by, kinds="XO", min_depth=0).kind) == [*"XXOO"]
    assert list(stagewise.track(bx, by, model=model).score) == [1] * 4


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    """A model that learned from text, and the same rows with the types that pandas has."""
    folder, rng, count = tmp_path_factory.mktemp("typed"), np.random.default_rng(0), 300
    gaps = rng.random(count) < 0.1
    rows = pd.DataFrame(
        {
            "price": rng.uniform(1000, 9000, count).round(1).astype("float32"),
            "visits": pd.Series(rng.integers(0, 50, count), dtype="Int64").mask(gaps),
            "region": pd.Categorical(rng.choice(["NA", "EU", "=A1"], count)),
            "member": pd.Series(rng.random(count) < 0.5, dtype="boolean").mask(gaps[::-1]),
            "zip": rng.choice(["00501", "02139", "90210"], count),
            "grade": rng.choice(["0.1", "1.1", "7", "07", "other"], count),
            "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, count), "D"),
            "waited": pd.to_timedelta(rng.integers(0, 9999, count), "s"),
            "target": rng.integers(0, 2, count),
        }
    )
    rows.to_csv(folder / "rows.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    settings = "--set=train.max_steps=20", "--set=model.width=16", "--set=convert.not_missing=NA"
    command("init", folder / "project", "--task=table", "--data", folder / "rows.csv", *settings)
    project = Project(folder / "project")
    project.run_here("table.convert"), project.run_here("train")
    command("predict", "models/model.pt", "../rows.csv", "--out=../out.csv", cwd=project.root)
    return model_of(project), rows, pd.read_csv(folder / "out.csv").iloc[:, -3:]


@pytest.mark.parametrize(
    "held",
    [
        lambda it: it,
        lambda it: it.convert_dtypes(dtype_backend="pyarrow"),
        lambda it: it.astype({"region": object, "member": object, "visits": float}),
        lambda it: it.astype({"zip": int, "member": float}).astype({"zip": "category"}),
        lambda it: it.assign(grade=it.grade.astype(object).replace("0.1", np.float32(0.1))),
        lambda it: it.drop(columns="target").iloc[:, ::-1].set_axis(["same"] * len(it)),
        lambda it: it.set_index(["since", "region"]).assign(extra=[[1]] * len(it)),
    ],
)
def test_a_dataframe_keeps_its_types_and_index_and_gets_the_files_answers(typed, held):
    model, rows, expected = typed
    given = held(rows)
    before, found = given.copy(), model.predict(given)
    pd.testing.assert_frame_equal(found.iloc[:, :-4], before)
    pd.testing.assert_frame_equal(given, before)
    pd.testing.assert_frame_equal(found.iloc[:, -3:].reset_index(drop=True), expected, rtol=1e-6)


def test_categories_that_are_unseen_or_that_pandas_took_for_missing_stop_the_call(typed):
    model, rows, _ = typed
    with pytest.raises(stagewise.Error, match=r"(?s)300 of 300 rows, zip .*`allow_unseen`"):
        model.predict(rows.assign(zip=12345))
    assert len(model.predict(rows.assign(zip=12345), allow_unseen=True)) == 300
    with pytest.raises(stagewise.Error, match=r"(?s)region has missing.*keep_default_na=False"):
        model.predict(pd.read_csv(io.StringIO(rows.to_csv()), dtype={"grade": str}))


def test_a_pickled_model_has_the_weights_that_it_was_given_since(typed):
    model, rows, _ = typed
    tuned = pickle.loads(pickle.dumps(model))
    for weight in tuned.module.parameters():
        weight.data *= 0.5
    found = pickle.loads(pickle.dumps(tuned)).predict(rows)
    assert found.equals(tuned.predict(rows))
    assert not found.equals(model.predict(rows))


def test_a_model_and_its_copies_never_go_back_to_the_file(tiny, tmp_path):
    path, psi = tmp_path / "model.pt", islands(box())["psi"]
    psi = psi + np.random.default_rng(0).normal(0, 0.02, psi.shape)
    path.write_bytes((tiny.root / "models/model.pt").read_bytes())
    model = stagewise.load(path)
    points, tracks = model.predict(psi), stagewise.track(psi=psi, model=path)
    earlier, other = pickle.dumps(model), torch.load(path, weights_only=True)
    halved = {name: weight / 2 for name, weight in other["weights"].items()}
    torch.save(other | {"weights": halved, "example": None}, path)
    assert not stagewise.load(path).predict(psi).equals(points)
    copies = [pickle.loads(earlier), pickle.loads(pickle.dumps(model))]
    path.unlink()
    for copy in (model, *copies, pickle.loads(earlier)):
        assert copy.predict(psi).equals(points)
        assert stagewise.track(psi=psi, model=copy).equals(tracks)


def test_a_table_takes_a_threshold_no_rows_and_classes_as_text(typed):
    model, rows, _ = typed
    assert [model.predict(rows, threshold=it).prediction.nunique() for it in (0, 1)] == [1, 1]
    assert list(model.predict(rows[:0])) == list(model.predict(rows))
    assert set(model.predict(rows.astype({"target": str})).prediction) <= {"0", "1"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, it: model.predict(it.drop(columns="price")), "has no column 'price'"),
        (lambda model, it: model.predict(it.assign(price="dear")), "row 0: price is 'dear'"),
        (lambda model, it: model.predict(it.assign(grade=7)), "any of the categories .*07"),
        (lambda model, it: model.predict(it.to_numpy()), "takes one pandas DataFrame"),
        (lambda model, it: model.predict(it, threshold=2), "threshold cannot be 2"),
        (lambda model, it: model.predict(it, zoom=2), "`zoom` does not apply"),
        (lambda model, it: model.predict(it, model=2), "cannot take these arguments"),
        (lambda model, it: stagewise.track(psi=np.eye(9), model=model), "of the table task"),
        (lambda model, it: stagewise.load(model.path, device="fast"), "`device` cannot be 'fast'"),
    ],
)
def test_a_mistake_with_a_model_raises_the_one_error(typed, mistake, message):
    with pytest.raises(stagewise.Error, match=message):
        mistake(*typed[:2])


@pytest.mark.parametrize("task", ["tags"])
def test_texts_may_be_one_a_series_records_or_a_dataframe(task, trained):
    model = model_of(project := trained(task))
    documents = pd.read_json(project.root / "data/documents/test.jsonl", lines=True, nrows=3)
    texts = documents.text.set_axis([*"abc"])
    expected = model.predict(texts)
    assert list(expected.index) == [*"abc"]
    parts = texts.str.split("\n", n=1, expand=True).set_axis(["title", "abstractText"], axis=1)
    for given in (parts, parts.to_dict("records"), texts.to_numpy(), iter(texts)):
        assert model.predict(given).to_numpy().tolist() == expected.to_numpy().tolist()
    assert model.predict(texts["b"]).tags.tolist() == [expected.tags["b"]]
    with pytest.warns(UserWarning, match="2 documents without text"):
        assert model.predict([None, np.nan]).tags.tolist() == [[], []]
    for wrong in ([3], 3, [{"body": "a"}], {"text": ["a", "b"]}):
        with pytest.raises(stagewise.Error, match=r"document 0|give a text|takes one"):
            model.predict(wrong)


@pytest.mark.parametrize("task", ["particles"])
def test_a_rollout_needs_enough_frames_and_a_length(task, trained):
    model, start = model_of(trained(task)), np.full((6, 1, 2), 0.5)
    assert model.predict(start, material=30, steps=3).shape == (9, 1, 2)
    for given, message in ((start, "say how far with `steps`"), (start[0], "have the shape")):
        with pytest.raises(stagewise.Error, match=message):
            model.predict(given, material=30)


@pytest.mark.slow
def test_the_manuals_examples_run_as_they_stand(trained, tmp_path):
    for task in (*SMALL, "blank"):
        (tmp_path / task).symlink_to(trained(task).root)
    page, flags = str(REPO / "docs/python.md"), doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.testfile(page, module_relative=False, optionflags=flags)
    assert not failed
    assert tried > 30
