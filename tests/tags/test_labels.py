"""Tags in each shape that data sets have them in, and documents in each layout."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from stagewise.core.console import Question, UserError
from stagewise.io.text import Rejects
from stagewise.tasks.tags.ingest.documents import data_files, read_records, to_document
from stagewise.tasks.tags.ingest.settings import Fields
from tests.projects import refusal
from tests.saving import LAYOUTS, TEXTS, options_for, saved

NAMES = ["rocks", "plants", "weather", "water"]
VECTORS = (np.arange(1, 31)[:, None] % 15 + 1 >> np.arange(4)) % 2
NUMBERS = [np.flatnonzero(it) for it in VECTORS]
TAGS = [[NAMES[n] for n in it] for it in NUMBERS]
BARE = pd.DataFrame({"pmid": range(30), "title": [f"Title {n}" for n in range(30)]})


@pytest.fixture
def convert(stage, tmp_path):
    """Gives each document's tags, in the order of the ids."""

    def run(cells, layout="plain.csv", **options):
        frame = cells if isinstance(cells, pd.DataFrame) else BARE.assign(meshMajor=list(cells))
        splits = stage(
            "convert", source=saved(frame, tmp_path, layout).name, text="title", **options
        )
        documents = sorted(
            (it for own in splits.values() for it in own), key=lambda d: int(d["id"])
        )
        return [it["labels"] for it in documents]

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, max_size=3, unique=True)), min_size=3, max_size=9))
def test_what_pandas_writes_reads_back_as_the_same_documents(tmp_path_factory, layout, rows):
    frame = pd.DataFrame(rows, columns=["title", "meshMajor"]).assign(pmid=range(7, 7 + len(rows)))
    source = saved(frame, tmp_path_factory.mktemp("documents"), layout)
    fields = Fields(id="pmid", text="title", labels="meshMajor", **options_for(layout, frame))
    files = data_files(source)
    found = [it for path in files for it in read_records(path, fields, dict, Rejects())]
    assert [to_document(it, fields)[:3] for it in found] == [
        (str(n), *row) for n, row in enumerate(rows, 7)
    ]


def test_the_tags_are_summed_up_and_sound_ones_get_no_warning(convert, capsys):
    assert convert(map(";".join, TAGS)) == TAGS
    said = capsys.readouterr().err
    assert "4 tags, 2.13 per document; the most frequent: 'plants' (16), " in said
    assert "warning" not in said
    assert convert([[0], [1], [0, 1]] * 10, "lines.jsonl")[:3] == [["0"], ["1"], ["0", "1"]]


@pytest.mark.parametrize(
    "classes",
    [
        ["World News", "Sports News", "Science and Health", "Arts"],
        ["very good", "good", "neutral", "bad", "very bad"],
        ["Infant, Newborn", "Humans", "Aged, 80 and over"],
        ["Sci/Tech", "Arts/Film", "Arts/Music", "Arts"],
        ["card_arrival", "lost_card", "top_up_failed", "card_not_working", "pending_top_up"],
        ["0.5", "1", "1.5", "2", "2.5", "5"],
        ["18-25", "25-35", "35-50"],
        ["10", "11", "100"],
        ["-1", "0", "1"],
        ["none", "spam", "abuse"],
        ["CO", "Co", "co"],
    ],
)
def test_ordinary_classes_are_kept_whole_and_apart(convert, classes):
    cells = np.resize(classes, 30).tolist()
    assert convert(cells) == [[cell] for cell in cells]


@pytest.mark.parametrize(
    "spell",
    [
        lambda tags: str(np.array(tags)),
        lambda tags: str([np.str_(it) for it in tags]),
        lambda tags: str(tuple(tags)),
        lambda tags: str([*tags, np.nan]),
        lambda tags: ";".join(f"[{it}]" for it in tags),
        lambda tags: "{" + str(tags)[1:-1] + "}",
        lambda tags: "{" + ",".join(tags) + "}",
        lambda tags: "[" + ", ".join(tags) + "]",
        lambda tags: "c(" + json.dumps(tags)[1:-1] + ")",
        lambda tags: "".join(f"<{it}>" for it in tags),
        lambda tags: str({it: float(it in tags) for it in NAMES}),
    ],
)
def test_a_list_is_read_as_any_program_prints_it(convert, spell):
    assert convert(map(spell, TAGS)) == TAGS


def test_numpys_list_of_numbers_is_a_list_unless_it_was_cut_short(convert):
    expected = [list(map(str, it)) for it in NUMBERS]
    assert convert(map(str, NUMBERS)) == convert(str(it * 1.0) for it in NUMBERS) == expected
    with pytest.raises(UserError, match="line 2: numpy left out part"):
        convert([str(np.arange(2000))] * 30)


@pytest.mark.parametrize(
    ("layout", "spell"),
    [
        ("lines.jsonl", np.ndarray.tolist),
        ("lines.jsonl", lambda it: (it > 0).tolist()),
        ("a.parquet", lambda it: it.astype("f4")),
        ("plain.csv", lambda it: str(it * 1.0)),
        ("plain.csv", lambda it: str(it > 0)),
        ("plain.csv", lambda it: "{" + ",".join("ft"[n] for n in it) + "}"),
        ("plain.csv", lambda it: f"(4,{np.flatnonzero(it).tolist()},{[1.0] * it.sum()})"),
        *(("plain.csv", lambda it, mark=mark: mark.join(map(str, it))) for mark in ("", *" ,;")),
    ],
)
def test_vectors_are_refused_until_the_parameter_says_so(convert, layout, spell):
    with pytest.raises(Question, match=r"looks like a vector.*\n.*convert\.vectors: true"):
        convert(map(spell, VECTORS), layout)
    assert convert(map(spell, VECTORS), layout, vectors=NAMES) == TAGS
    assert convert(map(spell, VECTORS), layout, vectors=True)[0] == ["1"]


def test_codes_in_an_array_of_postgres_keep_their_spelling(convert):
    cells = ["{250.10}", "{008.45,250.00}", '{"a, b",250.10,NULL}'] * 10
    assert convert(cells)[:3] == [["250.10"], ["008.45", "250.00"], ["a, b", "250.10"]]


@pytest.mark.parametrize("layout", ["plain.csv", "a.parquet"])
def test_columns_of_tags_may_be_blank_or_marked_and_differ_in_punctuation_alone(convert, layout):
    columns = {"C": [np.nan, -1, *[1, 0] * 14], "C++": [np.nan, -1, *[0, 1] * 14]}
    frame = BARE.assign(**columns)
    frame = (
        frame.set_index(pd.RangeIndex(30, name="pmid")).iloc[:, 1:] if "par" in layout else frame
    )
    assert convert(frame, layout, labels=["C", "C++"], missing=[-1]) == [["C"], ["C++"]] * 14


def test_a_vector_must_fit_its_names_and_hold_only_0_and_1(convert):
    with pytest.raises(UserError, match=r"line 2: its vector has 4 places, and convert\.vectors 2"):
        convert(VECTORS.tolist(), vectors=NAMES[:2])
    with pytest.raises(UserError, match=r"place 1 is '0\.5', where a tag needs 0 or 1"):
        convert((VECTORS / 2).tolist(), vectors=True)
    with pytest.raises(Question, match=r"convert\.vectors: false"):
        convert((VECTORS * 3).tolist())
    assert convert((VECTORS * 3).tolist(), vectors=False)[0] == ["0", "3"]


@pytest.mark.parametrize("layout", ["plain.csv", "a.xlsx", "a.parquet", "lines.jsonl"])
def test_a_column_per_tag_is_suggested_and_read(convert, layout):
    frame = BARE.join(pd.DataFrame(VECTORS, columns=NAMES).astype({"rocks": bool, "water": float}))
    with pytest.raises(UserError, match=r"list them: \[rocks, plants, weather, water]"):
        convert(frame, layout)
    assert convert(frame, layout, labels=NAMES) == convert(frame, layout, labels="*") == TAGS
    assert convert(frame, layout, labels="plants") == [[str(it)] for it in VECTORS[:, 1]]
    with pytest.raises(UserError, match=r"no field rock \(convert\.labels\)"):
        convert(frame, layout, labels=["plants", "rock"])


@pytest.mark.parametrize("mark", [*" ,|/\n+:&#-_、", ", ", " | ", "::", " - "])
def test_tags_joined_by_any_one_separator_are_split(convert, capsys, mark):
    assert convert(map(mark.join, TAGS)) == TAGS
    assert "; split at" in capsys.readouterr().err


def test_tags_of_several_words_are_split_only_at_their_separator(convert):
    tags = [[f"{tag} of sci-fi" for tag in own] for own in TAGS]
    assert convert(map(", ".join, tags)) == convert(map(" - ".join, tags)) == tags


def test_a_separator_that_the_tags_do_not_show_is_asked_for(convert):
    pairs = [[first, second] for first in NAMES for second in NAMES if first < second] * 5
    cells = list(map(" ".join, pairs))
    with pytest.raises(Question, match=r'several:  convert\.separator: " "'):
        convert(cells)
    assert convert(cells, separator=" ") == pairs
    assert convert(cells, separator=";") == [[cell] for cell in cells]
    with pytest.raises(Question, match="may be one tag or several"):
        convert(["a;b", "a|b", "c"] * 10)


def test_a_separator_that_first_comes_late_is_not_missed(convert):
    frame = pd.DataFrame({"pmid": range(1100), "meshMajor": ["rocks"] * 1099 + ["rocks|water"]})
    with pytest.raises(Question, match=r'convert\.separator: "\|"'):
        convert(frame.assign(title=frame.pmid))


def test_a_row_per_tag_gives_each_document_all_its_tags(convert, capsys):
    rows = BARE.assign(meshMajor=TAGS).explode("meshMajor")
    assert convert(rows) == TAGS
    assert "4 tags, 2.13 per document" in (said := capsys.readouterr().err)
    assert "34 records merged" in said
    assert "left out" not in said
    assert convert(rows.sort_values("meshMajor")) == list(map(sorted, TAGS))
    watery = [sorted(it) for it in TAGS if "water" in it]
    assert list(map(sorted, convert(rows, tags=["water"]))) == watery
    assert convert(rows.assign(title=rows.title.mask(rows.pmid.duplicated()))) == TAGS
    assert convert(rows, repeated_ids="first") == [it[:1] for it in TAGS]


def test_a_row_per_tag_with_an_id_per_row_is_asked_about(convert, stage):
    rows = BARE.assign(meshMajor=TAGS).explode("meshMajor").assign(pmid=range(64))
    with pytest.raises(Question, match=r"73% of the texts come again.*\n.*convert\.id: null"):
        convert(rows)
    assert len(convert(rows, repeated_ids="merge")) == 64
    splits = stage("convert", source="plain.csv", text="title", id=None)
    found = {it["text"]: it["labels"] for split in splits.values() for it in split}
    assert found == dict(zip(BARE.title, TAGS, strict=True))


def test_ids_that_start_again_lose_no_document(convert):
    assert sorted(convert(BARE.assign(meshMajor=TAGS, pmid=BARE.pmid % 10))) == sorted(TAGS)


def test_na_is_a_tag_or_missing_where_the_tags_show_which(convert, capsys):
    joined = list(map(";".join, TAGS))
    assert convert(["NA"] * 3 + joined[3:]) == TAGS[3:]
    assert "left out 3 records with NA for tags" in capsys.readouterr().err
    assert convert(["NA", "EU|NA", "EU"] * 10) == [["NA"], ["EU", "NA"], ["EU"]] * 10
    assert convert(["[NA]", "{EU,NA}", 'c("EU", NA)'] * 10)[:3] == [["NA"], ["EU", "NA"], ["EU"]]
    assert convert(["NA", "EU"] * 15, "a.parquet") == [["NA"], ["EU"]] * 15


@pytest.mark.parametrize(
    "cells", [("NA", "EU", "AS"), ("N/A", "a", "b"), ("None", "a", "b"), ("-1", "0", "2")]
)
def test_a_tag_that_may_mean_untagged_is_asked_about_once(convert, capsys, cells):
    with pytest.raises(Question, match=rf'convert\.not_missing: \["{cells[0]}"]'):
        convert(cells * 10)
    assert convert(cells * 10, not_missing=cells[:1]) == [[cell] for cell in cells] * 10
    assert convert(cells * 10, missing=cells[:1]) == [[cell] for cell in cells[1:]] * 10
    assert "convert." not in capsys.readouterr().err


def test_a_list_that_cannot_be_read_and_a_file_without_tags_stop(convert):
    with pytest.raises(Question, match="looks like a list"):
        convert(["['rocks', 'water"] * 30)
    with pytest.raises(UserError, match="no document has a tag"):
        convert([""] * 30)


def test_backslashes_are_refused_or_warned_of_with_their_parameter(convert, capsys):
    frame = BARE.assign(title=BARE.title + ' "so" called', meshMajor="a")
    with pytest.raises(UserError, match=r"line 2: .*set convert\.backslashes"):
        convert(frame, "escaped_and_quoted.csv")
    convert(frame, "escaped.csv")
    assert "its backslashes are kept as text" in capsys.readouterr().err


def test_predict_overwrites_no_file_of_its_input_folder(tagged, tmp_path):
    before = saved(BARE, tmp_path, "plain.csv").read_text()
    out = "--out", tmp_path / "plain.csv"
    assert "among the inputs" in refusal("predict", tagged.root / "models/model.pt", tmp_path, *out)
    assert (tmp_path / "plain.csv").read_text() == before


@pytest.mark.parametrize(
    "write",
    [
        ";#".join,
        lambda tags: f";#{';#'.join(tags)};#",
        lambda tags: ";#".join(f"{NAMES.index(tag) + 1};#{tag}" for tag in tags),
        " and ".join,
    ],
    ids=["SharePoint", "its choices", "its lookups", "and"],
)
def test_tags_joined_by_several_characters_come_apart_whole(convert, write):
    assert convert(map(write, TAGS)) == TAGS


def test_hashtags_keep_their_sign(convert):
    hashtags = [[f"#{tag}" for tag in tags] for tags in TAGS]
    assert convert(map(";".join, hashtags)) == hashtags
