"""Copies and near copies of a text stay on one side."""

import json

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

from tests.projects import in_this_process, script

SPLITS = "train", "valid", "test"


def words(rng, count):
    return [f"w{number}" for number in rng.integers(5000, size=count)]


def versions(length, changed, bases=150, around=""):
    """Three versions of each text, with `changed` words replaced in the later two."""
    rng, records = np.random.default_rng(0), []
    for base in range(bases):
        first = words(rng, length)
        for version in range(3):
            text = np.array(first, object)
            if version:
                text[rng.choice(length, changed, replace=False)] = words(rng, changed)
            title = f"{around} {' '.join(text)} {around}"
            records.append({"pmid": 3 * base + version, "title": title, "meshMajor": ["a"]})
    return records


@pytest.fixture
def divided(tmp_path):
    def run(files, status=0, **settings):
        (tmp_path / "source").mkdir(exist_ok=True)
        for name, records in files.items():
            (tmp_path / "source" / f"{name}.json").write_text(json.dumps(records))
        values = {"format_version": 2, "task": "tags", "convert": {"source": "source", **settings}}
        YAML().dump(values, tmp_path / "params.yaml")
        said = in_this_process(script("tags.convert").main, tmp_path, status=status).stderr
        if status:
            return said
        folder = tmp_path / "data/documents"
        parts = {name: pd.read_json(folder / f"{name}.jsonl", lines=True) for name in SPLITS}
        return pd.concat(parts, names=["split"]).reset_index("split"), said

    return run


@pytest.mark.parametrize("split", ["text", "hash"])
@pytest.mark.parametrize(("length", "changed"), [(12, 1), (30, 3), (200, 10)])
def test_texts_that_differ_in_a_few_words_stay_together(divided, split, length, changed):
    documents, _ = divided({"all": versions(length, changed)}, split=split)
    assert len(documents) == 450
    assert documents.groupby(documents.id // 3).split.nunique().max() == 1


def test_near_copies_in_a_script_without_spaces_stay_together(divided):
    rng = np.random.default_rng(0)
    texts = ["".join(map(chr, rng.integers(0x4E00, 0x5E00, 40))) for _ in range(100)]
    titles = [text + end for text in texts for end in "甲乙丙"]
    records = [{"pmid": n, "title": title, "meshMajor": ["a"]} for n, title in enumerate(titles)]
    documents, _ = divided({"all": records})
    assert documents.groupby(documents.id // 3).split.nunique().max() == 1


@pytest.mark.parametrize(("length", "families"), [(6, 100), (40, 8)], ids=["short", "many"])
def test_short_texts_in_other_punctuation_and_large_families_stay_together(
    divided, length, families
):
    rng = np.random.default_rng(0)
    texts = [" ".join(words(rng, length)) for _ in range(families)]
    ends = [".", "!", "?!"] if length == 6 else [f" version {n}" for n in range(40)]
    titles = [text + end for text in texts for end in ends]
    records = [{"pmid": n, "title": title, "meshMajor": ["a"]} for n, title in enumerate(titles)]
    documents, _ = divided({"all": records})
    assert documents.groupby(documents.id // len(ends)).split.nunique().max() == 1


def test_a_shared_template_makes_no_twins_and_moves_nothing(divided):
    template = " ".join(words(np.random.default_rng(1), 60))
    files = {"all": versions(12, 12, around=template)}
    assert divided(files)[0].split.tolist() == divided(files, near_twins=False)[0].split.tolist()
    assert divided(files)[0].id.tolist() == divided(files, near_twins=False)[0].id.tolist()


def test_parts_of_one_document_stay_together(divided):
    records = [record | {"pmid": record["pmid"] // 3} for record in versions(12, 12)]
    documents, _ = divided({"all": records})
    assert len(documents) == 450
    assert documents.groupby("id").split.nunique().max() == 1


def test_ids_that_start_again_in_an_own_test_cost_train_nothing(divided):
    records = [record | {"pmid": record["pmid"] % 300} for record in versions(12, 12)]
    assert len(divided({"train": records[:300], "test": records[300:]})[0]) == 450


def test_near_copies_can_be_declared_different(divided):
    documents, _ = divided({"all": versions(30, 1)}, near_twins=False)
    assert documents.groupby(documents.id // 3).split.nunique().max() > 1


def test_an_own_test_stays_and_its_twins_leave_train(divided):
    records = versions(30, 2)
    test = records[:120:3]
    documents, said = divided({"train": [it for it in records if it not in test], "test": test})
    assert documents.id[documents.split == "test"].tolist() == list(range(0, 120, 3))
    assert sorted(documents.id[documents.split != "test"]) == list(range(120, 450))
    assert "left out 80 documents with a twin" in said


def test_a_corpus_of_one_text_in_versions_names_the_way_out(divided):
    text = " ".join(words(np.random.default_rng(0), 30))
    records = [{"pmid": n, "title": f"{text} {n}", "meshMajor": ["a"]} for n in range(25)]
    assert "convert.near_twins: false" in divided({"all": records}, status=2)
