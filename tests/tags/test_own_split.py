"""The user's own split, in a field or in files of any format."""

import pandas as pd
import pytest

from stagewise.core.console import UserError

# Sorted, so that the first thousand records show only train.
ROWS = pd.DataFrame({"id": range(1100), "split": ["Train"] * 1040 + ["dev"] * 30 + ["test"] * 30})
ROWS = ROWS.assign(title=ROWS.id.map("Title {}".format), tags=["air", "water"] * 550)
TRAIN, TEST = (rows.drop(columns="split") for rows in (ROWS[:100], ROWS[1070:]))


@pytest.fixture
def ids(stage):
    def run(source):
        splits = stage("convert", source=source, text="title", labels="tags")
        return {split: [int(found["id"]) for found in splits[split]] for split in splits}

    return run


def test_a_field_of_train_and_test_is_the_split(ids, tmp_path, capsys):
    ROWS.to_csv(tmp_path / "a.csv", index=False)
    expected = {"train": range(1040), "valid": range(1040, 1070), "test": range(1070, 1100)}
    assert ids("a.csv") == {split: list(numbers) for split, numbers in expected.items()}
    assert "as the field split says" in capsys.readouterr().err


def test_an_untagged_test_of_a_field_gives_way_to_one_from_train(ids, tmp_path):
    ROWS.assign(tags=ROWS.tags.mask(ROWS.split == "test")).to_csv(tmp_path / "a.csv", index=False)
    found = ids("a.csv")
    assert sorted(found["train"] + found["test"]) == list(range(1040))


def test_another_word_stops_only_in_a_field_named_like_a_split(ids, tmp_path):
    rows = ROWS.replace("dev", "bus")
    rows.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(UserError, match="split also holds 'bus'"):
        ids("a.csv")
    rows.rename(columns={"split": "vehicle"}).to_csv(tmp_path / "a.csv", index=False)
    assert min(ids("a.csv")["test"]) < 1040


@pytest.mark.parametrize("train", ["train.csv", "data.csv"])
def test_a_test_file_is_the_test_in_any_format(ids, tmp_path, train):
    (tmp_path / "own").mkdir()
    TRAIN.to_csv(tmp_path / "own" / train, index=False)
    TEST.to_excel(tmp_path / "own/test.xlsx", index=False)
    assert ids("own")["test"] == TEST.id.tolist()


def test_sheets_named_train_and_test_stop_with_the_way_out(ids, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        TRAIN.to_excel(book, sheet_name="train", index=False)
        TEST.to_excel(book, sheet_name="test", index=False)
    with pytest.raises(UserError, match="save each as a file"):
        ids("a.xlsx")
