"""The user's own split, in files of any format or in sheets, and a test without labels."""

import numpy as np
import pandas as pd
import pytest

from stagewise.core.console import UserError
from tests.projects import table

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(130, 2)).round(3), columns=["a", "b"])
ROWS["target"] = RNG.integers(0, 2, 130)
TRAIN, TEST = ROWS[:100], ROWS[100:]


@pytest.fixture
def save(tmp_path):
    (tmp_path / "own").mkdir()

    def write(name, frame):
        path = tmp_path / "own" / name
        if path.suffix == ".jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            writers = {".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
            writers.get(path.suffix, frame.to_csv)(path, index=False)

    return write


def files_of_test(folder):
    places = table((folder / "data/rows/splits.csv").read_text())
    return [place["file"] for place in places if place["split"] == "test"]


@pytest.mark.parametrize("train", ["train.csv", "train.xlsx", "train.jsonl"])
@pytest.mark.parametrize("test", ["test.xlsx", "test.txt", "test.parquet", "test.csv.gz"])
def test_a_test_file_is_the_test_in_any_format(converted, save, tmp_path, train, test):
    save(train, TRAIN)
    save(test, TEST)
    assert len(converted("own").splits) == 130
    assert files_of_test(tmp_path) == 30 * [test]


def test_a_split_saved_in_two_formats_is_read_once(converted, save):
    for name, frame in {"train.csv": TRAIN, "test.csv": TEST, "test.xlsx": TEST}.items():
        save(name, frame)
    assert len(converted("own").splits) == 130


def test_a_test_file_that_cannot_be_read_is_not_passed_over(converted, save):
    save("train.csv", TRAIN)
    save("test.ods", TEST)
    with pytest.raises(UserError, match=r"test\.ods: save it as xlsx or CSV"):
        converted("own")


def test_sheets_named_train_and_test_are_the_split(converted, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        for title, frame in {"Notes": TEST[["a"]], "Test": TEST, "Train": TRAIN}.items():
            frame.to_excel(book, sheet_name=title, index=False)
    assert len(converted("a.xlsx").splits) == 130
    assert files_of_test(tmp_path) == 30 * ["Test"]
    assert len(converted("a.xlsx", sheet="Train").splits) == 100


@pytest.mark.parametrize("test", [TEST.assign(target=-1), TEST[["a", "b"]]], ids=["-1", "absent"])
def test_a_test_without_labels_gives_way_to_one_from_train(converted, save, tmp_path, test):
    save("train.csv", TRAIN)
    save("test.csv", test)
    save("sample_submission.csv", TEST[["target"]])
    done = converted("own")
    assert (len(done.splits), done.manifest["target"]["classes"]) == (100, ["0", "1"])
    assert set(files_of_test(tmp_path)) == {"train.csv"}


def test_minus_one_is_a_class_only_if_train_has_it(converted):
    frame = pd.concat([TRAIN.assign(split="train"), TEST.assign(split="test", target=-1)])
    assert len(converted(frame).splits) == 100
    assert len(converted(frame.replace({"target": {0: -1}})).splits) == 130


def test_a_test_whose_target_is_misnamed_stops(converted, save):
    save("train.csv", TRAIN)
    save("test.csv", TEST.rename(columns={"target": "label"}))
    with pytest.raises(UserError, match=r"test\.csv: only one of it and train\.csv has label"):
        converted("own")
