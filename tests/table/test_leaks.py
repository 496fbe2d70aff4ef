"""Twins, ids and dates, columns that give the target away, and categories that are cut."""

import re

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from sklearn.datasets import load_iris

from stagewise.core.console import Question, UserError
from tests.projects import stagewise


def coin_flips(rows=500, copies=4):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=list("abc"))
    frame["target"] = rng.choice(["heads", "tails"], rows)
    return pd.concat([frame] * copies).sample(frac=1, random_state=0).reset_index(drop=True)


def answers(asked):
    """The settings that a question offers, read as params.yaml would be."""
    lines = re.findall(r":  convert\.(.*)", str(asked.value))
    return [YAML(typ="safe").load(line) for line in lines]


def share_with_a_twin(frame, splits, columns, split):
    keys = frame[list(columns)].apply(tuple, axis=1)
    return keys[splits == split].isin(set(keys[splits == "train"])).mean()


@pytest.mark.parametrize("ids", [{}, {"id": 0}, {"ticket": 70_000}])
def test_a_new_project_keeps_repeated_rows_on_one_side_and_in_one_unit(converted, capsys, ids):
    frame = coin_flips().assign(**{name: np.arange(2000) + first for name, first in ids.items()})
    done = converted(frame)
    assert frame.assign(split=done.splits).groupby(list("abc")).split.nunique().max() == 1
    assert [len(it) for it in done.rows.values()] == pytest.approx([1400, 300, 300], abs=8)
    assert pd.DataFrame(done.rows["test"][:, [0, 1, -1]]).groupby([0, 1])[2].nunique().max() == 1
    assert done.manifest["twins"] == {"valid": 0, "test": 0, "by_chance": False}
    assert "warning" not in capsys.readouterr().err


def test_twins_that_are_declared_no_copies_are_split_freely_and_counted(converted, capsys):
    done = converted(frame := coin_flips(), group_twins=False)
    for split in ("valid", "test"):
        share = share_with_a_twin(frame, done.splits, "abc", split)
        assert done.manifest["twins"][split] == pytest.approx(share)
        assert share > 0.9
    assert "warning" not in capsys.readouterr().err


def test_an_own_test_stays_and_its_twins_leave_train(converted, capsys):
    frame = coin_flips(copies=2)
    frame["part"] = np.resize(["train", "train", "train", "valid", "test"], len(frame))
    done = converted(frame)
    assert ((done.splits == "test") == (frame.part == "test")).all()
    latest = frame.part.map({"train": 0, "valid": 1, "test": 2})
    leaving = latest < latest.groupby([frame.a, frame.b, frame.c]).transform("max")
    assert ((done.splits == "unused") == leaving).all()
    assert f"left out {leaving.sum()} rows with a twin" in capsys.readouterr().err


@pytest.mark.parametrize(("columns", "values"), [(3, 3), (6, 4), (5, 10)])
def test_rows_that_repeat_by_chance_are_no_leak(converted, capsys, columns, values):
    rng = np.random.default_rng(columns)
    frame = pd.DataFrame(rng.choice(list("abcdefghij")[:values], (3000, columns))).add_prefix("c")
    done = converted(frame.assign(target=rng.choice(["x", "y"], 3000)))
    assert "warning" not in capsys.readouterr().err
    assert done.manifest["twins"]["by_chance"]
    assert (
        done.manifest["twins"]["test"] == share_with_a_twin(frame, done.splits, frame, "test") > 0
    )


def test_copies_are_found_among_few_categories_too(converted):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(list("abcd"), (500, 6))).add_prefix("c")
    frame = pd.concat([frame.assign(target=rng.choice(["x", "y"], 500))] * 4)
    assert converted(frame).manifest["twins"]["test"] == 0


def test_a_huge_group_of_twins_does_not_become_the_test(converted):
    frame = coin_flips(1000, copies=1)
    frame.loc[:399, list("abc")] = 0
    for seed in range(8):
        assert set(converted(frame, seed=seed).splits[:400]) == {"train"}


@pytest.mark.parametrize("share", [0.5, 0.03])
def test_a_column_that_gives_a_class_away_is_named_and_a_good_one_is_not(converted, capsys, share):
    rng = np.random.default_rng(0)
    left = rng.random(3000) < share
    frame = pd.DataFrame(
        {
            "good": rng.normal(2.0 * left),
            "refund": np.where(left, rng.lognormal(3, 1, 3000).round(2), 0),
            "reason": np.where(left, rng.choice(["price", "moved"], 3000), "none"),
            "closed": np.where(left, "2024-03-01", ""),
            "target": np.where(left, "left", "stayed"),
        }
    )
    with pytest.raises(Question, match="refund, reason, closed alone each gives target") as asked:
        converted(frame)
    ignored, used = answers(asked)
    assert list(converted(frame, **ignored).columns) == ["good"]
    assert len(converted(frame, **used).columns) == 4
    assert "warning" not in capsys.readouterr().err


def test_a_function_of_a_number_gives_it_away_and_a_close_correlate_does_not(converted):
    rng = np.random.default_rng(0)
    price = rng.lognormal(10, 1, 1000)
    size = np.log(price) + rng.normal(0, 0.2, 1000)
    with pytest.raises(Question, match=": tax alone gives target away"):
        converted(pd.DataFrame({"size": size, "tax": np.sqrt(price).round(), "target": price}))


def test_iris_has_no_giveaway(converted):
    assert len(converted(load_iris(as_frame=True).frame).columns) == 4


def visits(name="customer_id", spelled="C{:04}".format, effect=1.0):
    """Six rows for each customer, whose answer is their own by `effect`, and else the bill's."""
    rng, who = np.random.default_rng(0), np.repeat(np.arange(200), 6)
    bill, own = rng.normal(size=1200), rng.normal(size=(2, 200))
    frame = pd.DataFrame({name: map(spelled, who), "height": own[0][who], "bill": bill})
    odds = effect * own[1][who] + (1 - effect) * (bill + rng.normal(size=1200))
    return frame.assign(target=np.where(odds > 0, "yes", "no")).sample(frac=1, random_state=0)


def series(walk=1.0):
    rng, days = np.random.default_rng(1), pd.date_range("2020-01-01", periods=1500)
    weather, season = rng.normal(size=1500), np.sin(2 * np.pi * np.arange(1500) / 365.25)
    level = walk * rng.normal(size=1500).cumsum() + season + np.arange(1500) / 500
    sales = level + 2 * weather + rng.normal(size=1500)
    return pd.DataFrame({"date": days.astype(str), "weather": weather, "target": sales})


@pytest.mark.parametrize(
    ("name", "spelled"),
    [("customer_id", "C{:04}".format), ("Subject #", int), ("who", int), ("who", "n{}x".format)],
)
def test_an_id_that_changes_the_score_is_asked_about_once(converted, capsys, name, spelled):
    frame = visits(name, spelled)
    with pytest.raises(Question, match="depends on how the rows are split") as asked:
        converted(frame)
    by_group, mixed = answers(asked)
    assert (by_group, mixed) == ({"group": name}, {"independent": [name]})
    splits = converted(frame, **by_group).splits
    assert frame.assign(split=splits).groupby(name).split.nunique().max() == 1
    splits = converted(frame, **mixed).splits
    assert frame.assign(split=splits).groupby(name).split.nunique().max() == 3
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("as_numbers", [False, True])
def test_a_date_that_changes_the_score_is_asked_about_once(converted, as_numbers):
    frame = series()
    frame["date"] = frame.date.str.replace("-", "") if as_numbers else frame.date
    with pytest.raises(Question, match="times as large by date") as asked:
        converted(frame)
    by_time, mixed = answers(asked)
    expected = ["train"] * 1050 + ["valid"] * 225 + ["test"] * 225
    assert converted(frame, **by_time).splits.tolist() == expected
    assert converted(frame, **mixed).splits.tolist() != expected


def test_the_id_that_matters_is_found_among_others_and_with_few_values(converted):
    frame, rng = visits("who", lambda n: f"M{n // 10}"), np.random.default_rng(1)
    frame["target"] = frame.groupby("who").height.transform("first") + rng.normal(0, 0.5, 1200)
    with pytest.raises(Question, match=r"convert\.group: who"):
        converted(frame)
    others = {f"{name}_id": rng.integers(20, size=1200) for name in "abcd"}
    with pytest.raises(Question, match=r"convert\.group: customer_id"):
        converted(visits().assign(**others).iloc[:, ::-1])


def test_a_giveaway_is_asked_about_before_a_date(converted):
    frame = series()
    with pytest.raises(Question, match=": double alone gives target away"):
        converted(frame.assign(double=2 * (frame.target % 3), target=frame.target % 3))


def test_animals_that_grow_at_their_own_rates_are_asked_about(converted):
    rng, (chick, age) = np.random.default_rng(0), np.divmod(np.arange(600), 12)
    weight = 40 + age * rng.normal(15, 2, 50)[chick] + rng.normal(size=600)
    with pytest.raises(Question, match=r"convert\.group: chick"):
        converted(pd.DataFrame({"chick": chick, "age": age, "target": weight}))


def test_another_name_for_each_of_many_classes_is_a_giveaway_and_no_id(converted):
    frame = coin_flips(800, copies=1).assign(target=[f"species {n % 40}" for n in range(800)])
    with pytest.raises(Question, match="latin alone gives target away"):
        converted(frame.assign(latin=frame.target + "us"))


@pytest.mark.parametrize(("name", "cells"), [("is_train", (True, False)), ("is_test", (0, 1))])
def test_a_column_of_yes_and_no_can_name_the_split(converted, name, cells):
    frame = coin_flips(copies=1).assign(**{name: np.resize(cells, 500)})
    assert ((converted(frame).splits == "test") == (frame[name] == cells[1])).all()


def test_a_date_in_several_columns_is_asked_about_by_its_year(converted):
    days = pd.to_datetime((frame := series()).pop("date")).dt
    with pytest.raises(Question, match=r"convert\.time: year"):
        converted(frame.assign(year=days.year, month=days.month, day=days.day))


@pytest.mark.parametrize("frame", [visits(effect=0), series(walk=0)], ids=["id", "date"])
def test_an_id_or_a_steady_trend_that_changes_nothing_is_no_question(converted, capsys, frame):
    converted(frame)
    assert "split at random" in capsys.readouterr().err


def test_group_and_time_hold_together_and_a_row_without_a_date_trains(converted, capsys):
    frame = visits().reset_index(drop=True)
    days = 3 * frame.customer_id.str[1:].astype(int) + np.arange(1200) % 40
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    frame.loc[frame.customer_id == "C0199", "day"] = None
    frame["split"] = converted(frame, group="customer_id", time="day").splits
    used = frame[frame.split != "unused"]
    spans = used.groupby("split").day.agg(["min", "max"]).loc[["train", "valid", "test"]]
    assert spans.stack().is_monotonic_increasing
    assert used.groupby("customer_id").split.nunique().max() == 1
    assert set(frame.split[frame.day.isna()]) == {"train"}
    assert len(used) > 1100
    said = capsys.readouterr().err
    assert "6 without one train" in said
    assert f"left out {1200 - len(used)} rows" in said


def test_init_asks_at_once_and_writes_the_project(tmp_path):
    visits().to_csv(tmp_path / "a.csv", index=False)
    done = stagewise("init", tmp_path / "project", "--task=table", "--data", tmp_path / "a.csv")
    assert "convert.group: customer_id" in done.stderr
    assert (tmp_path / "project/dvc.yaml").exists()


@pytest.mark.parametrize("words", [("train", "holdout"), ("Training", "PublicTest")])
def test_a_column_that_names_the_split_is_followed_and_is_no_input(converted, words):
    frame = coin_flips(copies=1).assign(usage=np.resize([words[0]] * 3 + [words[1]], 500))
    done = converted(frame)
    assert ((done.splits == "test") == (frame.usage == words[1])).all()
    assert list(done.columns) == list("abc")
    assert "usage" in converted(frame, types={"usage": "category"}).columns


def test_a_category_with_a_train_in_it_is_no_split(converted):
    frame = coin_flips(copies=1).assign(mode=np.resize(["train", "bus"], 500))
    assert "mode" in converted(frame).columns
    with pytest.raises(UserError, match="line 3: split is 'bus', and the split needs train"):
        converted(frame.rename(columns={"mode": "split"}))


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("KDDTrain+.csv.gz", "KDDTest+.csv.gz"),
        ("train/0.csv", "test/0.csv"),
    ],
)
def test_files_that_name_the_split_are_followed(converted, tmp_path, names):
    frame = coin_flips(copies=1)
    for name, part in zip(names, (frame[:400], frame[400:]), strict=True):
        (path := tmp_path / "parts" / name).parent.mkdir(parents=True, exist_ok=True)
        part.to_csv(path, index=False)
    converted("parts")
    places = pd.read_csv(tmp_path / "data/rows/splits.csv")
    assert ((places.split == "test") == (places.file == names[1])).all()
    assert (places.split == "valid").mean() == pytest.approx(0.8 * 0.15, abs=0.005)
    frame[:9].to_csv(tmp_path / "parts/more.csv", index=False)
    with pytest.raises(UserError, match=r"name the split, but not more\.csv"):
        converted("parts")


def test_a_cut_category_says_how_many_rows_it_loses(converted, capsys):
    shops = np.random.default_rng(0).integers(0, 400, 4000)
    frame = pd.DataFrame({"shop": [f"s{it}" for it in shops], "target": np.arange(4000) % 2})
    kept = converted(frame, max_categories=40).columns["shop"]["categories"]
    lost = f"max_categories keeps 40, so {1 - frame.shop.isin(kept).mean():.0%} of the rows"
    assert lost in capsys.readouterr().err
    converted(frame, max_categories=400)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("row", range(4))
def test_a_target_that_no_loss_can_hold_is_refused_by_its_line(converted, row):
    frame = pd.DataFrame({"x": np.arange(200) / 7, "target": np.arange(200) / 3})
    frame.loc[row, "target"] = 1e200
    with pytest.raises(UserError, match=rf"a.csv, line {row + 2}: target is 1e\+200"):
        converted(frame)
