"""Twins, columns that give the target away, and categories that are cut."""

import numpy as np
import pandas as pd
import pytest

from stages.console import UserError

TWINS = "have a twin in train"


def coin_flips(rows=500, copies=4):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=list("abc"))
    frame["target"] = rng.choice(["heads", "tails"], rows)
    return pd.concat([frame] * copies).sample(frac=1, random_state=0).reset_index(drop=True)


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


@pytest.mark.parametrize("settings", [{"group_twins": False}, {"split": "part"}])
def test_another_split_stays_and_its_twins_are_counted(converted, capsys, settings):
    frame = coin_flips()
    if "split" in settings:
        frame["part"] = np.resize(["train", "train", "train", "valid", "test"], len(frame))
    done = converted(frame, **settings)
    assert "part" not in frame or (done.splits == frame.part).all()
    for split in ("valid", "test"):
        share = share_with_a_twin(frame, done.splits, "abc", split)
        assert done.manifest["twins"][split] == pytest.approx(share)
        assert share > 0.9
    said = capsys.readouterr().err
    assert TWINS in said
    assert "away" not in said  # although each column finds the twin, and so the answer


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
    converted(frame)
    assert "warning: refund, closed, reason alone each gives target away" in capsys.readouterr().err
    converted(frame, types=dict.fromkeys(["refund", "reason", "closed"], "ignored"))
    assert "warning" not in capsys.readouterr().err


def test_a_function_of_a_number_gives_it_away(converted, capsys):
    rng = np.random.default_rng(0)
    price = rng.lognormal(10, 1, 1000)
    size = np.log(price) + rng.normal(0, 0.4, 1000)
    converted(pd.DataFrame({"size": size, "tax": np.sqrt(price).round(), "target": price}))
    assert "warning: tax alone gives target away" in capsys.readouterr().err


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
