import gzip
import io
import json
import zipfile

import pytest
from hypothesis import example, given, strategies as st

from stagewise.core.console import UserError
from stagewise.io import json_text
from stagewise.io.json_records import as_written, convert_json, read_json
from stagewise.io.text import Rejects

SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e300, 1e300)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))
RECORDS = [
    {"id": str(n), "text": f"é{'ü' * n} ]}}, {{", "year": [None, "20", n][n % 3]} for n in range(60)
]


def joined(records, between):
    return between.join(json.dumps(record, ensure_ascii=False) for record in records)


def keyed(records):
    return {it["id"]: {k: v for k, v in it.items() if k != "id"} for it in records}


LAYOUTS = {
    "one line": lambda records: json.dumps(records, ensure_ascii=False),
    "a record a line": lambda records: "[\n" + joined(records, ",\n") + "\n]\n",
    "pretty": lambda records: json.dumps(records, indent=2),
    "under a key": lambda records: json.dumps({"n": [1], "docs": records, "more": {}}, indent=1),
    "allMeSH": lambda records: '{"articles":[\n' + joined(records, ",\n") + "]}",
    "allMeSH's quirk": lambda records: "{'articles'=[\n" + joined(records, ",\n") + "\n]}\n",
    "keyed": lambda records: json.dumps(keyed(records)),
    "keyed and pretty": lambda records: json.dumps(keyed(records), indent=4),
    "lines": lambda records: joined(records, "\n"),
    "blank lines and CRLF": lambda records: joined(records, "\r\n\r\n") + "\r\n",
    "pretty ones in a row": lambda records: "\n".join(json.dumps(it, indent=2) for it in records),
}


@pytest.fixture(params=[2**20, 300])
def _block_size(request, monkeypatch):
    """Small blocks make a small file cross every seam, and go to other cores."""
    monkeypatch.setattr("stagewise.io.text.BLOCK", request.param)
    monkeypatch.setattr(json_text, "GLANCE", request.param)
    monkeypatch.setattr(json_text, "LONGEST_NAME", 40)


def read(path, **options):
    return list(read_json(path, lambda _, raw: json.loads(raw), **options))


@given(
    st.lists(VALUES, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(range(4, 41, 4)),
    st.sampled_from([None, 1]),
)
@example([{"\x80\x80\U00011000": "\ue000"}], "utf-8", 4, None)
def test_any_values_keep_their_order_across_any_seams(
    tmp_path_factory, records, encoding, size, indent
):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(records, indent=indent, ensure_ascii=False), encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagewise.io.text.BLOCK", size)
        patch.setattr(json_text, "GLANCE", 1)
        patch.setattr("stagewise.core.parallel.cores", lambda: 1)
        assert convert_json(path, path.with_suffix(".jsonl"), None, None) == len(records)
    assert list(map(json.loads, path.with_suffix(".jsonl").read_bytes().splitlines())) == records


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_every_layout_and_encoding_gives_the_same_records(tmp_path, capsys, layout, encoding):
    data = LAYOUTS[layout](RECORDS).encode(encoding)
    (tmp_path / "a.json").write_bytes(data)
    assert read(tmp_path / "a.json") == RECORDS
    assert capsys.readouterr().err.count("is read as cp1252") == (
        encoding == "latin-1" and not data.isascii()
    )


def test_packed_files_are_read_and_damaged_ones_refused(tmp_path):
    data = LAYOUTS["allMeSH"](RECORDS).encode()
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("all/a.json", data)
        archive.writestr("__MACOSX/all/._a.json", "")
    for path in (tmp_path / "a.gz", tmp_path / "a.zip"):
        assert read(path) == RECORDS
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(UserError, match="cannot be unpacked"):
            read(path)


def test_the_allmesh_sample_and_long_numbers_come_through_exactly(outside, tmp_path):
    sample = outside / "mesh/allmesh-sample.json"
    assert read(sample) == json.loads(sample.read_bytes())["articles"]
    record = b'{"a": 0.10000000000000000000001, "b": 123456789012345678901234567890, "c": NaN}'
    (tmp_path / "a.json").write_bytes(b"[" + record + b"]")
    assert list(read_json(tmp_path / "a.json", as_written)) == [record]


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", [40, 59])
@pytest.mark.parametrize("damage", ["tru", '"unclosed', "[1, "])
def test_a_broken_record_is_named_by_its_line_or_set_aside(tmp_path, layout, place, damage):
    records = [it | {"year": "HERE"} if n == place else it for n, it in enumerate(RECORDS)]
    if layout == "keyed":  # on one line, where only a brace before a name shows a record's start
        records = [it | {"text": "plain"} for it in records]
    written = LAYOUTS[layout](records)
    start = written.rindex(f'"{place}"', 0, written.index("HERE"))
    start = start if "keyed" in layout else written.rindex("{", 0, start)
    line = written.count("\n", 0, start) + 1
    (tmp_path / "a.json").write_bytes(written.replace('"HERE"', damage).encode())
    with pytest.raises(UserError, match=rf"a\.json, line {line}: broken JSON"):
        convert_json(tmp_path / "a.json", tmp_path / "a.jsonl", None, None)
    assert not (tmp_path / "a.jsonl").exists()

    rejects = Rejects(stream=io.StringIO())
    assert read(tmp_path / "a.json", rejects=rejects) == records[:place] + records[place + 1 :]
    aside = json.loads(rejects.stream.getvalue())
    assert aside["line"] == line
    assert damage in aside["text"]


@pytest.mark.parametrize(
    "written",
    [
        '[{"a":1},{"x":1,"a":oops},{"a":2}]',
        '[{"a":1},{"a":oops,"in":[{"a":7},{"a":8}]},{"a":2}]',
        '{"in":[{"a":7}],"a":oops}\n{"a":1}\n{"a":2}',
    ],
)
def test_only_the_broken_record_is_set_aside_whatever_it_holds(tmp_path, written):
    (tmp_path / "a.json").write_text(written)
    rejects = Rejects(stream=io.StringIO())
    assert read(tmp_path / "a.json", rejects=rejects) == [{"a": 1}, {"a": 2}]
    assert rejects.count == 1


def test_a_file_that_is_cut_off_between_records_is_not_taken_for_whole(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"articles":[\n{"a": 1},\n{"a": 2},\n')
    with pytest.raises(UserError, match="cut off"):
        read(tmp_path / "a.json")
    assert len(read(tmp_path / "a.json", rejects=Rejects(stream=io.StringIO()))) == 2
    assert "cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("", "is empty"),
        ("pmid,title", "expected a JSON list"),
        ('[{"a": 1}] [{"a": 2}]', "more after the end"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "both train and test hold records"),
        ("[" * 100_000, "nested more than 200 deep"),
        (
            "[\n" + 9**6 * "{},\n" + "[" * 201 + "]" * 201 + ",\n{}]",
            "531,443: the record is nested",
        ),
        ('[{"a": "' + "x" * 2**25, "longer than the limit of 16 MB"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, written, message):
    (tmp_path / "a.json").write_text(written)
    with pytest.raises(UserError, match=message):
        list(read_json(tmp_path / "a.json", as_written))


def test_a_key_chooses_among_lists_and_nothing_is_passed_over_silently(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps({"tags": [{}], "response": {"docs": RECORDS}}))
    assert read(tmp_path / "a.json", key="response.docs") == RECORDS
    assert "passed over tags" in capsys.readouterr().err
    with pytest.raises(UserError, match="has no key docs, only tags, response"):
        read(tmp_path / "a.json", key="docs")
