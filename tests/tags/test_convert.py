import csv
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from stagewise.core.console import Question, UserError
from stagewise.io.text import BadRecord
from stagewise.tasks.tags.convert import HashSet
from stagewise.tasks.tags.predict import TextReader
from tests.projects import stagewise


def article(number, **changes):
    own = {"pmid": str(number), "title": f"Title {number}", "abstractText": "Some text."}
    return (
        own | {"meshMajor": ["Humans", f"Tag {number % 3}"], "year": 2000 + number % 10} | changes
    )


def save(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def by_id(splits):
    return {it["id"]: it | {"split": split} for split in splits for it in splits[split]}


def test_cohens_abstracts_all_arrive(stage, outside):
    splits = stage("convert", source=str(outside / "mesh/cohen2006.jsonl.gz"))
    documents = by_id(splits).values()
    assert len(documents) == 10_720
    assert len({label for it in documents for label in it["labels"]}) == 6_144
    assert sum(it["year"] is None for it in documents) == 293
    assert [len(splits[it]) / 10_720 for it in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)


def test_odd_values_are_understood_and_all_that_is_left_out_is_counted(stage, tmp_path, capsys):
    records = [
        article(1, pmid=1, title=None, year="2019 Jan-Feb", meshMajor=["A", "A", " B ", 7]),
        article(2, pmid=10**30, abstractText=["Two", "parts \ud83d"], year="19", meshMajor="A; B"),
        article(3, pmid=3.0, title=1984, year="20200131", meshMajor=[]),
        article(1, title=None, meshMajor=["A"]),
        article(4, title="", abstractText=None),
        article(5, meshMajor=None),
    ]
    documents = by_id(stage("convert", source=save(tmp_path / "a.jsonl", records)))
    assert {name: (it["text"], it["labels"], it["year"]) for name, it in documents.items()} == {
        "1": ("Some text.", ["A", "B", "7"], 2019),
        str(10**30): ("Title 2\nTwo parts �", ["A", "B"], None),
        "3": ("1984\nSome text.", [], 2020),
    }
    said = capsys.readouterr().err
    for reason in ("without text", "whose tags are null"):
        assert f"left out 1 record {reason}" in said


def test_added_documents_move_none_across_a_hash_split(stage, tmp_path):
    few, many = (
        by_id(stage("convert", source=save(tmp_path / "a.jsonl", map(article, range(count)))))
        for count in (100, 300)
    )
    assert few.items() < many.items()


def test_years_and_tags_filter_and_years_split(stage, tmp_path):
    source = save(tmp_path / "a.jsonl", [*map(article, range(90)), article(90, year=None)])
    years = {"years": "2003-", "split": "year", "valid_from": 2007, "test_from": 2009}
    splits = stage("convert", source=source, tags=["Tag 0", "Absent"], **years)
    assert {split: Counter(it["year"] for it in splits[split]) for split in splits} == {
        "train": dict.fromkeys(range(2003, 2007), 3),
        "valid": {2007: 3, 2008: 3},
        "test": {2009: 3},
    }
    with pytest.raises(UserError, match="a split is empty"):
        stage("convert", source=source, **years | {"test_from": 2020})
    assert (tmp_path / "data/documents/test.jsonl").read_text().count("\n") == 3


def test_a_folder_keeps_its_split_and_test_keeps_a_repeated_id(stage, tmp_path):
    save(tmp_path / "own/train.jsonl", map(article, range(100)))
    save(tmp_path / "own/test.jsonl", map(article, [99, 100]))
    carved = stage("convert", source="own")
    assert [it["id"] for it in carved["test"]] == ["99", "100"]
    assert len(carved["train"]) + len(carved["valid"]) == 99
    save(tmp_path / "own/validation/part-0.json", map(article, [200, 201]))
    assert [len(its) for its in stage("convert", source="own").values()] == [99, 2, 2]


@pytest.mark.parametrize(
    "unlabelled", [{"meshMajor": -1}, {"meshMajor": None}, {"meshMajor": ""}, {}]
)
def test_a_test_without_tags_is_no_test_so_one_is_taken_from_train(
    stage, tmp_path, capsys, unlabelled
):
    save(tmp_path / "own/train.jsonl", (article(n, meshMajor=n % 2) for n in range(100)))
    bare = ({"pmid": n, "title": "A", "abstractText": n} | unlabelled for n in range(100, 120))
    save(tmp_path / "own/test.jsonl", bare)
    splits = stage("convert", source="own")
    assert sorted(map(int, by_id(splits))) == list(range(100))
    assert all(splits.values())
    assert "test.jsonl has no tags, so test is taken from train" in capsys.readouterr().err


def test_a_test_whose_tags_are_misnamed_or_partly_minus_one_stops(stage, tmp_path):
    save(tmp_path / "own/train.jsonl", (article(n, meshMajor=n % 2) for n in range(100)))
    save(tmp_path / "own/test.jsonl", [{"pmid": 100, "title": "A", "mesh": 1}])
    with pytest.raises(UserError, match=r"test\.jsonl: has no field meshMajor"):
        stage("convert", source="own")
    save(tmp_path / "own/test.jsonl", (article(100 + n, meshMajor=n - 1) for n in range(3)))
    with pytest.raises(Question, match="holds '-1'"):
        stage("convert", source="own")


def test_ids_that_start_again_in_each_file_lose_nothing_and_the_test_keeps_its_tags(
    stage, tmp_path
):
    save(tmp_path / "own/train.jsonl", (article(n, meshMajor=["a"]) for n in range(100)))
    others = [article(n, title=f"Other {n}", meshMajor=["b"]) for n in range(9)]
    save(tmp_path / "own/test.jsonl", [*others, article(99, meshMajor=["b"])])
    splits = stage("convert", source="own")
    assert [it["labels"] for it in splits["test"]] == [["b"]] * 10
    assert len(splits["train"]) + len(splits["valid"]) == 99


def test_hugging_faces_class_names_are_the_tags(stage, tmp_path):
    table = pa.Table.from_pylist([article(n, meshMajor=n % 3 - 1) for n in range(30)])
    features = {"meshMajor": {"names": ["rocks", "water"], "_type": "ClassLabel"}}
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(noted), tmp_path / "a.parquet")
    documents = by_id(stage("convert", source="a.parquet"))
    expected = {str(n): [["rocks"], ["water"]][n % 3 - 1] for n in range(30) if n % 3}
    assert {name: it["labels"] for name, it in documents.items()} == expected


def test_a_text_under_another_name_is_asked_about_and_a_title_alone_is_not(stage, tmp_path):
    titles = [{"pmid": n, "title": f"T {n}", "meshMajor": ["a"], "time": "1"} for n in range(30)]
    assert len(by_id(stage("convert", source=save(tmp_path / "a.jsonl", titles)))) == 30
    for name, text in (("abstract", "short"), ("body", "many words " * 9)):
        source = save(tmp_path / "a.jsonl", (it | {name: text} for it in titles))
        with pytest.raises(Question, match=rf'convert\.text: \["title", "{name}"]'):
            stage("convert", source=source)


def test_init_tells_a_question_at_once_and_writes_the_project(tmp_path):
    source = save(tmp_path / "a.jsonl", (article(n, meshMajor=n % 4 - 1) for n in range(30)))
    done = stagewise("init", tmp_path / "project", "--task=tags", "--data", source)
    assert 'convert.missing: ["-1"]' in done.stderr
    assert (tmp_path / "project/params.yaml").exists()


def test_predict_needs_the_fields_that_no_training_record_lacked(stage, tmp_path):
    def reader(records):
        stage("convert", source=save(tmp_path / "a.jsonl", records))
        return TextReader(
            json.loads((tmp_path / "data/documents/fields.json").read_text())["fields"]
        )

    title = {"pmid": "7", "title": "A"}
    read = reader(map(article, range(30)))
    assert read(title | {"abstractText": None}) == read({"id": 7, "text": "A"}) == ("7", "A")
    with pytest.raises(BadRecord, match="has no abstractText, which the model reads"):
        read(title)
    read = reader([*map(article, range(30)), title | {"meshMajor": ["Humans"]}])
    assert read(title) == ("7", "A")
    with pytest.raises(BadRecord, match="but has abstract"):
        read(title | {"abstract": "B"})


def test_a_named_encoding_is_used(stage, tmp_path):
    rows = (f"{n},текст {n},{['да', 'нет'][n % 2]}" for n in range(30))
    (tmp_path / "a.csv").write_text("\n".join(["pmid,title,meshMajor", *rows]), "cp1251")
    first = by_id(stage("convert", source="a.csv", encoding="cp1251"))["1"]
    assert (first["text"], first["labels"]) == ("текст 1", ["нет"])


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("a.csv", ",", "utf-8"), ("a.csv", ";", "cp1252"), ("a.tsv", "\t", "utf-16")],
)
def test_tables_are_read_as_spreadsheets_save_them(stage, tmp_path, name, delimiter, encoding):
    rows = [
        ["7", '#1 “says”, "so";\r\nand more', "Pneumonia, Viral|Café"],
        ["8", "b", "['x' 'y']"],
        ["9", "c", ""],
    ]
    with (tmp_path / name).open("w", encoding=encoding, newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(
            [["Export"], ["ID", "Body", "Tags"], *rows, []]
        )
    documents = by_id(stage("convert", source=name, text="body", labels="tags", separator="|"))
    assert {name: (it["text"], it["labels"]) for name, it in documents.items()} == {
        "7": (rows[0][1], ["Pneumonia, Viral", "Café"]),
        "8": ("b", ["x", "y"]),
        "9": ("c", []),
    }


def test_a_stray_quotation_mark_swallows_no_rows(stage, tmp_path):
    rows = [
        "id,title,meshMajor",
        '1,"open,A',
        "2,plain,A",
        '3,"So" he said,A',
        "4,a,A",
        "5,b,A",
        "6,c,A,B",
    ]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    with pytest.raises(UserError, match=r"a\.csv, line 2: a quotation mark.*convert\.set_aside"):
        stage("convert", source="a.csv")
    assert set(by_id(stage("convert", source="a.csv", set_aside=True))) == set("245")
    aside = (tmp_path / "data/documents/set_aside.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in aside] == [2, 4, 7]
    (tmp_path / "a.tsv").write_text("\n".join(rows[:-1]).replace(",", "\t"))
    assert by_id(stage("convert", source="a.tsv"))["3"]["text"] == '"So" he said'
    (tmp_path / "a.tsv").write_text("\n".join([*rows[:3], '3,disks of 5",A']).replace(",", "\t"))
    assert set(by_id(stage("convert", source="a.tsv"))) == set("123")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "mesh"}, "no field mesh .*did you mean meshMajor"),
        ({"text": "body"}, r"no field body \(convert.text\), only pmid, title"),
        ({"split": "year"}, "needs valid_from"),
        ({"years": "recent"}, "convert.years cannot be"),
    ],
)
def test_a_wrong_parameter_is_explained(stage, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        stage("convert", source=save(tmp_path / "a.jsonl", map(article, range(9))), **settings)


def test_repeats_are_those_that_a_set_finds():
    rng, seen, plain = np.random.default_rng(0), HashSet(), set()
    for size in rng.integers(0, 60, 100):
        hashes = [2**64 - 1 - int(value) for value in rng.integers(0, 2000, size)]
        assert seen.add(hashes).tolist() == [it not in plain and not plain.add(it) for it in hashes]
