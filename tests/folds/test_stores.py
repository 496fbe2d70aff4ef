"""What each stock task stores for a fold's model to learn from: nothing of its test."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

from benchmarks.measuring import PREPARATION, plain_project
from stagewise.core.spec import stock_spec
from stagewise.scaffold.params_file import all_sections, parse_assignments
from tests.projects import SMALL, Project

pytestmark = pytest.mark.slow
FOLDS = [0, 1, 2]
SPLITS = "train", "valid", "test"


def prepared(root, task, settings, before_convert=None):
    values = parse_assignments(SMALL[task], all_sections(task)) | settings | {"folds": FOLDS}
    project = Project(plain_project(root, task, values))
    for name in PREPARATION[task]:
        if name == "convert" and before_convert:
            before_convert(root)
        project.run_here(f"{task}.{name}")
    return project


def folders(project, task):
    for fold in FOLDS:
        for name in stock_spec(task).fold_stages:
            project.stage(f"{task}.{name}", env={"STAGEWISE_FOLD": str(fold)})
        yield project.root / f"data/folds/{fold}"


def assert_each_is_tested_once_and_unseen(folds, everything):
    """Each fold has, by split, the contents of its samples, which twins share."""
    for train, valid, test in folds:
        assert not set(test) & {*train, *valid}
        assert not set(valid) & set(train)
    assert sorted(sample for *_, test in folds for sample in test) == sorted(everything)


def test_a_tables_twins_share_a_fold_and_the_scale_is_of_the_folds_train(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.normal(size=300).round(5), "b": rng.normal(size=300).round(5)})
    rows = pd.concat([rows, rows[:100]], ignore_index=True)
    rows.assign(target=rows.a + rng.normal(size=400)).to_csv(tmp_path / "rows.csv", index=False)
    project = prepared(tmp_path / "project", "table", {"convert.source": f"{tmp_path}/rows.csv"})
    folds = []
    for folder in folders(project, "table"):
        sides = pd.read_csv(folder / "rows/splits.csv").split
        folds.append([rows.a[sides == split].tolist() for split in SPLITS])
        sizes = [(folder / f"rows/{split}.f32").stat().st_size for split in SPLITS]
        assert sizes == [16 * len(part) for part in folds[-1]]
        target = json.loads((folder / "rows/manifest.json").read_text())["target"]
        answers = pd.read_csv(tmp_path / "rows.csv").target
        assert target["mean"] == pytest.approx(answers[sides == "train"].mean())
    assert_each_is_tested_once_and_unseen(folds, rows.a)


def test_near_copies_a_given_test_and_what_was_generated_from_a_folds_test_stay_out(tmp_path):
    rng, source = np.random.default_rng(0), tmp_path / "texts"
    texts = [" ".join(f"w{word}" for word in rng.integers(300, size=30)) for _ in range(140)]
    records = [
        {"id": f"d{n}", "text": text, "labels": [f"t{n % 3}"]} for n, text in enumerate(texts)
    ]
    records += [{**it, "id": f"{it['id']}b", "text": it["text"] + " too"} for it in records[20:60]]
    records[-1]["labels"] = records[59]["labels"] = ["t0", "rare"]
    source.mkdir()
    for name, part in (("test", records[:20]), ("train", records[20:])):
        (source / f"{name}.jsonl").write_text("".join(json.dumps(it) + "\n" for it in part))
    fields = {"convert.id": "id", "convert.text": ["text"], "convert.labels": "labels"}
    project = prepared(tmp_path / "project", "tags", {"convert.source": str(source), **fields})
    generated = [
        {"id": "new", "text": "w1", "labels": ["made"], "generated_by": "m", "examples": ["d70"]},
        {"id": "old", "text": "w1", "labels": ["of unknown origin"], "generated_by": "m"},
    ]
    lines = "".join(json.dumps(record) + "\n" for record in generated)
    (project.root / "generated/documents.jsonl").write_text(lines)

    folds = []
    for folder in folders(project, "tags"):
        parts = [pd.read_json(folder / f"documents/{split}.jsonl", lines=True) for split in SPLITS]
        folds.append([[name.removesuffix("b") for name in part.id] for part in parts])
        labels = json.loads((folder / "tokens/manifest.json").read_text())["vocabulary"]["labels"]
        made = ["made"] * ("d70" in folds[-1][0])
        assert set(labels) == {*parts[0].labels.sum(), *made}
    assert_each_is_tested_once_and_unseen(folds, [it["id"].strip("b") for it in records[20:]])


def test_a_picture_and_its_copy_share_a_fold_and_patches_are_of_its_train(tmp_path):
    def copy_some(root):
        for kind in ("images", "masks"):
            for path in sorted((root / "data/simulated" / kind).iterdir())[:8]:
                shutil.copy(path, path.with_stem(f"{path.stem}_copy"))

    project = prepared(tmp_path / "project", "masks", {"simulate.pictures": 30}, copy_some)
    folds = []
    for folder in folders(project, "masks"):
        split = pd.read_csv(folder / "split.csv")
        names = split.name.str.replace("_copy", "")
        folds.append([names[split.split == side].tolist() for side in SPLITS])
        patches = json.loads((folder / "patches.json").read_text())
        for side in ("train", "valid"):
            assert {split.split[picture] for picture, *_ in patches[side]} == {side}
    assert len(names) == 38
    assert_each_is_tested_once_and_unseen(folds, names)


def test_a_simulation_is_whole_in_one_fold(tmp_path):
    project = prepared(tmp_path / "project", "xpoint", {"simulate.runs": 6, "simulate.sheets": 0})
    folds = []
    for folder in folders(project, "xpoint"):
        split = json.loads((folder / "split.json").read_text())
        folds.append([[unit["run"] for unit in split[side]] for side in SPLITS])
        with h5py.File(folder / "patches.h5") as patches:
            assert {run.decode() for run in patches["train/run"]} <= set(folds[-1][0])
    runs = [path.name for path in (project.root / "data/simulated").glob("run_*")]
    assert_each_is_tested_once_and_unseen(folds, runs)


def test_the_trajectories_of_train_and_valid_are_dealt_out_and_the_given_tests_are_not(tmp_path):
    def digests(folder):
        for split in SPLITS:
            with h5py.File(folder / f"trajectories/{split}.h5") as store:
                yield [group.attrs["sha256"] for group in store.values()]

    sizes = {"simulate.train": 5, "simulate.test": 1, "simulate.steps": 16}
    project = prepared(tmp_path / "project", "particles", sizes)
    folds = [list(digests(folder)) for folder in folders(project, "particles")]
    train, valid, (test,) = digests(project.root / "data")
    assert_each_is_tested_once_and_unseen(folds, train + valid)
    assert test not in str(folds)
