"""Records as people and programs save them, through the reader that tables and tags share."""

import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import example, given, strategies as st

from stagewise.core.console import Question, UserError
from stagewise.io.records import Reading, open_records
from stagewise.io.text import Dialect, text_blocks


@pytest.fixture
def read(tmp_path):
    def run(data, name="a.csv", wanted=("city",), complete=True, classes=None, **dialect):
        if data is not None:
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        reading = Reading(wanted, Dialect(**dialect), complete=complete, classes=classes)
        return list(open_records(tmp_path / name, reading).map(dict))

    return run


def cities(records):
    return [record["city"] for record in records]


@pytest.mark.parametrize("city", ["é", "Zürich", "São Paulo", "€5", "±3 °C", "“Œuvre”", "Ærø"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_tiny_file_from_windows_needs_no_setting(read, city, encoding):
    assert cities(read(f"city,n\r\n{city},1\r\n".encode(encoding))) == [city]
    record = json.dumps({"city": city}, ensure_ascii=False)
    assert cities(read(record.encode(encoding), "a.jsonl")) == [city]


@given(st.text(min_size=1).map(lambda text: text.lstrip("\ufeff")))
@example('[{"\x80\x80": "€5"}]')
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_bytes(text.encode())
    assert "".join(text_blocks(path)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_in_a_big_file(read, encoding):
    text = "city,n\n" + f"{'Rome' * 50},1\n" * 6000 + "Málaga,2\n"
    assert cities(read(gzip.compress(text.encode(encoding)), "a.csv.gz"))[5999:] == [
        "Rome" * 50,
        "Málaga",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("size", range(4, 40, 4))
def test_no_character_is_cut_by_the_end_of_a_block(read, monkeypatch, encoding, size):
    monkeypatch.setattr("stagewise.io.text.BLOCK", size)
    names = ["a" * n + "東😀é" * n for n in range(1, 9)]
    text = "\ufeff" * (encoding != "utf-8") + "\r\n".join(["city", *names])
    assert cities(read(text.encode(encoding))) == names


@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("東京、", "cp932"), ("Rome", "utf-16-le")]
)
def test_a_named_encoding_overrides(read, city, encoding):
    assert cities(read(f"city,n\n{city},1\n".encode(encoding), encoding=encoding)) == [city]


def test_the_code_page_of_training_is_for_files_that_are_not_unicode(read):
    city = "Москва"
    for encoding in ("cp1251", "utf-8", "utf-16"):
        assert cities(read(f"city\n{city}\n".encode(encoding), code_page="cp1251")) == [city]


def test_bytes_that_fit_no_encoding_ask_for_one(read):
    with pytest.raises(Question, match=r"convert\.encoding"):
        read("city\n東京、\n".encode("cp932"))
    with pytest.raises(Question, match="is not utf_8 throughout"):
        read("city\nMálaga\n".encode() + b"Rome\n" * 200_000 + "Málaga\n".encode("cp1252"))
    with pytest.raises(UserError, match="'hex' is no encoding of text"):
        read("city\nRome\n", encoding="hex")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("mark", ",\t")
def test_a_stray_carriage_return_stays_in_its_cell(read, end, mark):
    rows = [["city", "note"], ["a\rb", "c"], ["d", "e\rf"], ['"g"', "h\ri"], ['"j\rk"', "l"]]
    found = read("".join(mark.join(row) + end for row in rows))
    assert [list(record.values()) for record in found] == [
        [cell.strip('"') for cell in row] for row in rows[1:]
    ]


def test_carriage_returns_between_whole_rows_end_them(read):
    assert cities(read('city,n\r"a\nb",1\rc,2\r')) == ["a\nb", "c"]
    assert cities(read("city,n\na,1\rb,2\rc,3\n")) == ["a", "b", "c"]


def test_cells_keep_their_spaces_unless_those_pad_a_quotation_mark(read):
    assert read('city,n\n a , 1\n" b ", 2 \nc, "3, 4"\n') == [
        {"city": " a ", "n": " 1"},
        {"city": " b ", "n": " 2 "},
        {"city": "c", "n": "3, 4"},
    ]


def test_a_file_without_a_telling_suffix_is_known_by_its_start(read):
    assert cities(read("city\tn\r\nRome\t1\r\n".encode("utf-16"), "a.txt")) == ["Rome"]
    assert cities(read('{"city": "Rome"}\n', "a.txt")) == ["Rome"]


def test_joined_files_may_each_have_a_header_and_a_bom(read):
    assert cities(read("\ufeffcity,n\nRome,1\n\ufeffcity,n\nOslo,2\n")) == ["Rome", "Oslo"]


def test_a_short_row_is_filled_only_where_its_last_cell_shows_that_nothing_slid(read):
    rows = "city,n,note\n" + "Rome,1,fine\nOslo,2\n" * 3
    assert [record["note"] for record in read(rows, complete=False)] == ["fine", ""] * 3
    for slid in ("Rome,fine", "Rome,never seen"):
        with pytest.raises(UserError, match="line 8: has 2 cells under 3 columns"):
            read(rows + slid, complete=False)
    with pytest.raises(UserError, match="line 4: has 2 cells"):
        read("city,n,m\nRome,1,2\nOslo,3,4\nRome,5\n", complete=False)
    with pytest.raises(UserError, match="line 3: has 2 cells"):
        read(rows)


def test_a_lone_cell_is_a_short_row_unless_it_is_a_remark(read):
    text = "city,n\n# checked\nRome,1\n\nNorth of the Alps\nOslo,2\nSource: the census\n"
    assert cities(read(text)) == ["Rome", "Oslo"]
    for lone in ("Oslo\n", "New York\nOslo,2\n"):
        with pytest.raises(UserError, match="line 3: has 1 cell under 2 columns"):
            read("city,n\nRome,1\n" + lone)


@pytest.mark.parametrize("orient", ["columns", "split"])
def test_a_json_table_keeps_its_cells_as_written_and_its_index_as_ids(read, orient):
    cells = {"city": ["007", "2024-01-02", "NA"], "n": [10**18 + 1, 2, 3]}
    frame = pd.DataFrame(cells, index=["a", "b", "c"])
    expected = frame.reset_index(names="id").to_dict("records")
    assert read(frame.to_json(orient=orient), "a.json") == expected


def test_a_wanted_json_column_may_come_after_the_first_glance(read, monkeypatch):
    monkeypatch.setattr("stagewise.io.text.BLOCK", 40)
    monkeypatch.setattr("stagewise.io.json_text.GLANCE", 40)
    columns = {name: {"0": "Rome", "1": "Oslo"} for name in [*"abcdefgh", "city"]}
    assert cities(read(json.dumps(columns), "a.json")) == ["Rome", "Oslo"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ('{"city": {"0": "Rome"},\n"n": {"0": 1},}', "broken JSON: .* line 2"),
        ('{"city": ["Rome", ' + "[" * 300 + "]" * 300 + "]}", "nested more than 200 deep"),
        ('{"city": ["Rome", ' + "[" * 100_000, "nested more than 200 deep"),
    ],
    ids=["broken", "deep", "bottomless"],
)
def test_a_json_table_that_cannot_be_read_is_refused_with_its_cause(read, written, message):
    with pytest.raises(UserError, match=message):
        read(written, "a.json")


def test_only_a_json_table_by_column_must_fit_in_memory(read, monkeypatch):
    monkeypatch.setattr("stagewise.core.memory.fits", lambda needed: needed < 1000)
    names = ["Rome"] * 100
    with pytest.raises(UserError, match="a table by column, which is read whole, needs"):
        read(gzip.compress(json.dumps({"city": names}).encode()), "a.json.gz")
    records = [{"city": name} for name in names]
    for layout in ({"tags": ["a"], "docs": records}, dict(enumerate(records))):
        assert cities(read(json.dumps(layout), "a.json")) == names


def test_hugging_faces_class_codes_get_their_names_and_minus_one_is_null(read, tmp_path):
    label = {"names": ["rocks", "water"], "_type": "ClassLabel"}
    features = {"one": label, "many": {"feature": label, "_type": "List"}}
    table = pa.table({"one": [1, -1, 0], "many": [[1, 0], [-1], []]})
    noted = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(noted, tmp_path / "a.parquet")
    assert [it["one"] for it in read(None, "a.parquet", classes="one")] == ["water", None, "rocks"]
    found = read(None, "a.parquet", classes="many")
    assert [it["many"] for it in found] == [["water", "rocks"], None, []]
    assert [it["one"] for it in found] == [1, -1, 0]


def workbook(path, rows, stored=b""):
    """Save rows whose formulas have no value or, as XlsxWriter leaves them, one that is made up."""
    book = openpyxl.Workbook()
    for row in [["city", "n"], *rows]:
        book.active.append(row)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            for empty in (b"<v />", b"<v/>", b"<v></v>"):
                data = data.replace(empty, b"<v>%s</v>" % stored)
            archive.writestr(name, data)


@pytest.mark.parametrize("stored", [b"", b"0"])
def test_formulas_that_were_never_computed_stop_where_their_values_would_be_used(
    read, tmp_path, stored
):
    workbook(tmp_path / "a.xlsx", [["Rome", 1], ["Oslo", "=B2+1"]], stored)
    assert cities(read(None, "a.xlsx")) == ["Rome", "Oslo"]
    for options in ({"wanted": ["city", "n"]}, {"complete": False}):
        with pytest.raises(UserError, match="n has formulas with no stored values, from row 3"):
            read(None, "a.xlsx", **options)
    workbook(tmp_path / "a.xlsx", [["Rome", 1], ["Oslo", 2], ["Total", "=SUM(B2:B3)"]], stored)
    assert [it["n"] for it in read(None, "a.xlsx", complete=False)] == ["1", "2", ""]
