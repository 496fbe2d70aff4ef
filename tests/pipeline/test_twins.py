"""Each task counts the held-out samples that are in train too, and a new project has none."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.projects import REPO, Project, stages_run, stagewise

WARNING = "have a twin in train"


def test_a_released_params_file_keeps_its_leaky_split_and_is_told_so(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 8))).add_prefix("x")
    frame = pd.concat([frame.assign(target=rng.choice(["a", "b"], 60))] * 4)
    frame.to_csv(tmp_path / "a.csv", index=False)
    project = Project(tmp_path / "project")
    stagewise("init", project.root, "--task=table", "--data", tmp_path / "a.csv")
    released = (REPO / "tests/released/0.3.0/table/params.yaml").read_text()
    released = released[: released.index("simulate:")] + released[released.index("convert:") :]
    (project.root / "params.yaml").write_text(released)
    project.set("convert.source", str(tmp_path / "a.csv"))
    assert project.dvc("repro").stderr.count(WARNING) == 2  # from convert, and beside the scores
    assert stages_run(project.dvc("repro")) == []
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
    said = project.run_here("tags.convert").stderr
    project.run_here("tags.augment")
    project.run_here("tags.tokenize")
    train, test = (
        pd.read_json(project.root / f"data/documents/{it}.jsonl", lines=True).id % 100
        for it in ("train", "test")
    )
    share = project.json("data/tokens/manifest.json")["twins"]["test"]
    assert share == test.isin(train).mean()
    assert (share > 0.9) == (share > 0) == (WARNING in said) == (split == "hash")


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
