import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter

from stages.console import UserError
from stages.masks import convert, patchify
from stages.masks.dataset.files import PATCHES, SPLIT
from tests.masks.pictures import labels, picture, save, save_pairs, stored


@pytest.fixture
def split(stage):
    def split(source="in", **settings):
        stage(convert, source=source)
        stage(patchify, **{"size": 16, "max_patches": 120, **settings})
        return pd.read_csv(SPLIT, dtype=str).set_index("name")

    return split


def save_slices(name, count, seed=0):
    volume = gaussian_filter(np.random.default_rng(seed).normal(size=(count, 36, 44)), 2)
    save(f"in/{name}.npy", volume)
    save(f"in/{name}_mask.npy", np.array([labels(n) for n in range(count)]))


def test_unrelated_pictures_are_split_singly_and_new_ones_move_none(split, capsys):
    save_pairs(range(40))
    before = split().split
    assert "by picture" in capsys.readouterr().err
    assert before.tolist() != sorted(before, key=["train", "valid", "test"].index)
    save_pairs(range(50))
    assert split().split[before.index].equals(before)


def test_a_group_stays_in_one_split_and_is_one_test_unit(split):
    save_pairs(f"p{patient}_shot{shot}" for patient in range(8) for shot in range(3))
    table = split(group=r"p(\d+)_")
    assert table.groupby("unit").split.nunique().to_dict() == dict.fromkeys("01234567", 1)
    assert table.split.nunique() == 3
    with pytest.raises(UserError, match=r"patchify.group, q.., is not in p0_shot0"):
        split(group=r"q\d")


def test_consecutive_slices_are_split_in_blocks_or_by_whole_stacks(split):
    save_slices("a", 20)
    assert split().split.tolist() == 13 * ["train"] + 3 * ["valid"] + 4 * ["test"]
    assert split(split="pictures").split.tolist()[:13] != 13 * ["train"]
    for seed, name in enumerate("bcd", 1):
        save_slices(name, 12, seed)
    assert split().groupby("unit").split.nunique().to_dict() == dict.fromkeys("abcd", 1)


def test_the_public_slices_are_known_for_what_they_are_and_the_tiles_are_not(
    split, outside, capsys
):
    table = split(str(outside / "masks/membrane"))
    assert table.split.tolist() == 20 * ["train"] + 4 * ["valid"] + 6 * ["test"]
    split(str(outside / "masks/blowholes"))
    assert "test, by picture" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (("train", "val", "test"), [{"train"}, {"valid"}, {"test"}]),
        (("Training", "Testing"), [{"train", "valid"}, {"test"}]),
        (("TrainSet", "testA"), [{"train", "valid"}, {"test"}]),
        (("data", "test"), [{"train", "valid"}, {"test"}]),
        (("train", "val"), [{"train", "valid"}, {"test"}]),
    ],
)
def test_folders_are_obeyed_and_a_missing_split_comes_from_train(split, folders, expected):
    save_pairs(f"{folder}/{n}" for folder in folders for n in range(6))
    splits = split().split
    assert [set(splits.filter(like=f"{it}/")) for it in folders] == expected


def test_named_pictures_are_held_out_and_a_shared_group_is_warned_of(split, capsys):
    save_pairs(["a[1]", "a2", "b1", "b2", "c1", "=c2"])
    found = split(valid=["a[1]"], test=["b*"], group="[abc]").split
    assert found.to_dict() == {"'=c2": "train", "a2": "train", "a[1]": "valid"} | {
        "b1": "test",
        "b2": "test",
        "c1": "train",
    }
    assert "the named splits share a," in capsys.readouterr().err
    for settings, message in [
        ({"test": ["d*"]}, r"patchify.test: 'd\*' is none of"),
        ({"valid": ["b1"], "test": ["b*"]}, "is in patchify.valid too"),
        ({"group": "[12]"}, "leaves nothing for valid"),
    ]:
        with pytest.raises(UserError, match=message):
            split(**settings)


def test_a_copy_is_a_twin_even_if_it_was_turned(split, capsys):
    save_pairs(["train/a", "train/b", "valid/a", "valid/b", "test/a"])
    split()
    assert "twin" not in capsys.readouterr().err
    save("in/images/valid/a.png", np.rot90(picture(0)))
    save("in/masks/valid/a.png", np.rot90(labels(0)))
    split()
    assert "50% of the valid pictures and 0% of the test's have a twin" in capsys.readouterr().err


def test_scaling_and_patches_know_nothing_of_the_test(split):
    save_pairs(["train/a", "train/b", "valid/a", "test/a"])
    split()
    before, train = json.loads(PATCHES.read_text()), np.array([picture(0), picture(1)]) / 255
    assert before["facts"]["scaling"]["mean"] == pytest.approx([train.mean()])
    assert before["facts"]["scaling"]["spread"] == pytest.approx([train.std()])
    save("in/images/test/a.png", picture(9) // 9)
    save("in/masks/test/a.png", labels(9))
    split()
    assert json.loads(PATCHES.read_text()) == before


@pytest.mark.parametrize("ratio", [1, None])
def test_training_patches_are_balanced_by_their_rarest_class_and_valid_is_not(split, ratio):
    for n in range(8):
        mask = np.zeros((200, 200), np.uint8)
        mask[20:50, 20:50], mask[150, 150], mask[:, 180:] = 1, 2, 255
        save(f"in/{n}.png", picture(n, mask.shape))
        save(f"in/{n}_mask.png", mask)
    split(empty_ratio=ratio, max_patches=200)
    masks, patches = [it for _, it in stored().values()], json.loads(PATCHES.read_text())
    windows = (
        [masks[n][i : i + 16, j : j + 16] for n, i, j in patches[it]] for it in ("train", "valid")
    )
    train, valid = (Counter(int(it[it < 255].max()) for it in own) for own in windows)
    assert train == {0: 100, 1: 50, 2: 50} if ratio else train[0] > 10 * (train[1] + train[2])
    assert valid[0] > 0.8 * valid.total()


def test_a_split_without_foreground_is_told_and_for_train_refused(split, capsys):
    save_pairs("abc")
    save("in/masks/a.png", 0 * labels(0))
    split(valid=["a"], test=["b"])
    assert "warning: valid has no pixel of the class 1" in capsys.readouterr().err
    with pytest.raises(UserError, match="train has no pixel of the class 1"):
        split(valid=["c"], test=["b"])
