"""Tags in each shape that data sets have them in, and documents in each layout."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.console import UserError
from stages.formats.text.broken import Rejects
from stages.tags.ingest.documents import document
from stages.tags.ingest.fields import Fields
from stages.tags.ingest.records import data_files, read_records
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
    fields = Fields(**options_for(layout, frame))
    files = data_files(source)
    found = [it for path in files for it in read_records(path, fields, dict, Rejects())]
    assert [document(it, fields)[:3] for it in found] == [
        (str(n), *row) for n, row in enumerate(rows, 7)
    ]


def test_the_tags_are_summed_up_and_sound_ones_get_no_warning(convert, capsys):
    assert convert(map(";".join, TAGS)) == TAGS
    said = capsys.readouterr().err
    assert "4 tags, 2.13 per document; the most frequent: 'plants' (16), " in said
    assert "warning" not in said
    convert(np.resize(["World News", "Sports News", "Science and Health", "Arts"], 30))
    assert convert([[0], [1], [0, 1]] * 10, "lines.jsonl")[:3] == [["0"], ["1"], ["0", "1"]]
    convert([["Infant, Newborn"], ["Humans"], ["Aged, 80 and over"]] * 10, "lines.jsonl")
    convert(np.resize([10, 11, 100], 30))
    assert "convert.separator" not in (said := capsys.readouterr().err)
    assert "vector" not in said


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
    with pytest.raises(UserError, match=r"looks like a vector.*set convert\.vectors"):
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


def test_a_vector_must_fit_its_names_and_hold_only_0_and_1(convert, capsys):
    with pytest.raises(UserError, match=r"line 2: its vector has 4 places, and convert\.vectors 2"):
        convert(VECTORS.tolist(), vectors=NAMES[:2])
    with pytest.raises(UserError, match=r"place 1 is '0\.5', where a tag needs 0 or 1"):
        convert((VECTORS / 2).tolist(), vectors=True)
    convert((VECTORS * 3).tolist())
    assert "its values are taken for tags" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["plain.csv", "a.xlsx", "a.parquet", "lines.jsonl"])
def test_a_column_per_tag_is_suggested_and_read(convert, capsys, layout):
    frame = BARE.join(pd.DataFrame(VECTORS, columns=NAMES).astype({"rocks": bool, "water": float}))
    with pytest.raises(UserError, match=r"list them: \[rocks, plants, weather, water]"):
        convert(frame, layout)
    assert convert(frame, layout, labels=NAMES) == convert(frame, layout, labels="*") == TAGS
    convert(frame, layout, labels="plants")
    assert "as convert.labels: [plants]" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no field rock \(convert\.labels\)"):
        convert(frame, layout, labels=["plants", "rock"])


@pytest.mark.parametrize("mark", [" ", ",", ", ", "|", "/", "\n"])
def test_unsplit_tags_get_a_warning_with_their_separator(convert, capsys, mark):
    convert(map(mark.join, TAGS))
    assert (
        f"if {json.dumps(mark[0])} separates tags, set convert.separator" in capsys.readouterr().err
    )
    assert convert(map(mark.join, TAGS), separator=mark[0]) == TAGS


def test_a_row_per_tag_says_what_is_lost_until_it_is_merged(convert, capsys):
    rows = BARE.assign(meshMajor=TAGS).explode("meshMajor")
    convert(rows)
    assert re.search("22 ids.* 34 tag assignments.*repeated_ids: merge", capsys.readouterr().err)
    assert convert(rows, repeated_ids="merge") == TAGS
    assert "warning" not in capsys.readouterr().err
    watery = [it for it in TAGS if "water" in it]
    assert convert(rows, repeated_ids="merge", tags=["water"]) == watery
    assert (
        convert(rows.assign(title=rows.title.mask(rows.pmid.duplicated())), repeated_ids="merge")
        == TAGS
    )
    convert(rows.assign(pmid=range(len(rows))))
    assert "53% of the documents repeat a text" in capsys.readouterr().err


def test_another_document_with_the_same_id_is_not_merged(convert, capsys):
    other = pd.DataFrame({"pmid": [0], "title": "Another", "meshMajor": [["fire"]]})
    assert convert(pd.concat([BARE.assign(meshMajor=TAGS), other]), repeated_ids="merge") == TAGS
    assert "with another text, so 1 document got lost" in capsys.readouterr().err


def test_na_is_missing_in_text_and_a_tag_where_the_file_has_types(convert, capsys):
    cells = ["NA"] * 3 + ["None"] + list(map(";".join, TAGS[4:]))
    assert convert(cells) == [["None"], *TAGS[4:]]
    said = capsys.readouterr().err
    assert "left out 3 records with NA for tags; if that is a tag, list it in convert.not_m" in said
    assert 'set convert.missing: ["None"]' in said
    assert convert(cells, missing=["None"], not_missing=["NA"]) == [["NA"]] * 3 + TAGS[4:]
    assert "warning" not in capsys.readouterr().err
    assert convert(cells, "a.parquet")[0] == ["NA"]
    assert "'NA', 'None' is learned as a tag" in capsys.readouterr().err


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
