"""Each task counts the held-out samples that are in train too, and by default it has none."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.projects import Project, stagewise

WARNING = "have a twin in train"


@pytest.mark.slow
def test_twins_that_the_user_allows_are_shown_beside_the_scores(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 8))).add_prefix("x")
    frame = pd.concat([frame.assign(target=rng.choice(["a", "b"], 60))] * 4)
    frame.to_csv(tmp_path / "a.csv", index=False)
    project = Project(tmp_path / "project")
    stagewise("init", project.root, "--task=table", "--data", tmp_path / "a.csv")
    project.set("convert.group_twins", False)
    project.set("train.max_steps", 5)
    assert project.dvc("repro").stderr.count(WARNING) == 1
    share = project.json("metrics/eval.json")["twins"]["test"]
    assert share > 0.9
    project.commit()
    assert f"**{share:.0%} of the test samples {WARNING}**" in project.check()


@pytest.mark.parametrize("split", ["text", "hash"])
def test_repeated_texts_under_other_ids(tmp_path, split):
    spellings = str.lower, str.upper, lambda it: it.replace(" ", "  "), str.lower
    texts = [spelled(f"some text {n}") for spelled in spellings for n in range(100)]
    records = [{"pmid": n, "title": it, "meshMajor": ["a"]} for n, it in enumerate(texts)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    project = Project(tmp_path / "project")
    chosen = ["--set=convert.split=hash"] if split == "hash" else []
    stagewise("init", project.root, "--task=tags", "--data", tmp_path / "a.json", *chosen)
    project.run_here("tags.convert")
    project.run_here("tags.augment")
    project.run_here("tags.tokenize")
    train, test = (
        pd.read_json(project.root / f"data/documents/{it}.jsonl", lines=True).id % 100
        for it in ("train", "test")
    )
    share = project.json("data/tokens/manifest.json")["twins"]["test"]
    assert share == test.isin(train).mean() == 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"drop_twins": False}, {"valid": ["run_001"], "test": ["copy_0"]}],
    ids=["new", "declared no copies", "named"],
)
def test_a_run_copied_into_other_folders(project, tmp_path, settings):
    runs = tmp_path / "runs"
    for name in ("run_000", "run_001", "run_002"):
        shutil.copytree(project.root / "data/simulated" / name, runs / name)
    for number in range(9):
        shutil.copytree(runs / "run_000", runs / f"copy_{number}")
    project.configure(convert={"source": str(runs)}, patchify=settings, evaluate={"rival": False})
    said = [project.run_here(f"xpoint.{it}").stderr for it in ("convert", "label", "patchify")][-1]
    project.run_here("evaluate")
    is_copy = {
        split: [unit["run"] not in ("run_001", "run_002") for unit in units]
        for split, units in project.json("data/split.json").items()
    }
    expected = {it: np.mean(is_copy[it]) * any(is_copy["train"]) for it in ("valid", "test")}
    assert project.json("metrics/eval.json")["twins"] == pytest.approx(expected, abs=1e-5)
    assert any(expected.values()) == ("drop_twins" in settings)
    assert "warning" not in said
    assert ("left out 18 frames" in said) == ("drop_twins" not in settings)
