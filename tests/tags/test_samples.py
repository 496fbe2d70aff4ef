"""The rows of samples.csv."""

import json

import pandas as pd
import pytest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from tests.projects import Project, stagewise


def test_scikit_learn_gets_micro_f1_from_the_rows_even_with_repeated_ids_and_rare_tags(tmp_path):
    (tmp_path / "own").mkdir()
    colours = ["red", 'a|b, "c"', "blå"]
    for split, numbers in (("train", range(120)), ("test", range(120, 150))):
        with (tmp_path / f"own/{split}.jsonl").open("w") as stream:
            for n in numbers:
                tags = [colours[n % 3], *([f"rare {n}"] if n % 10 == 9 else [])]
                text = f"w{n} v{n} u{n} colour{n % 3}"
                print(
                    json.dumps({"id": min(n, 148), "title": text, "meshMajor": tags}), file=stream
                )
    settings = "train.max_steps=20", "train.lr=0.01", "runtime.workers=0", "evaluate.rival=false"
    arguments = "--task", "tags", "--data", tmp_path / "own"
    stagewise("init", tmp_path / "project", *arguments, *(f"--set={it}" for it in settings))
    project = Project(tmp_path / "project")
    for stage in ("tags.convert", "tags.tokenize", "train", "evaluate"):
        project.run_here(stage)

    rows = pd.read_csv(project.root / "metrics/private/samples.csv", index_col="id")
    assert len(rows) == rows.index.nunique() == 30
    assert json.loads(rows.truth["139"]) == [colours[1], "rare 139"]
    tags = [*rows.truth.map(json.loads), *rows.prediction.map(json.loads)]
    true, predicted = MultiLabelBinarizer().fit_transform(tags).reshape(2, 30, -1)
    micro_f1 = project.json("metrics/eval.json")["micro"]["f1"]
    assert 0 < micro_f1 == pytest.approx(f1_score(true, predicted, average="micro"), abs=1e-5)
    assert rows.loss.tolist() == (true != predicted).sum(axis=1).tolist()
