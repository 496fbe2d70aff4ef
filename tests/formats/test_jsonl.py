import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.console import UserError
from stages.formats.jsonl import read_records, write_lines

SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e300, 1e300)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(st.lists(VALUES, max_size=4), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_records_keep_their_order_and_values(tmp_path_factory, records, encoding):
    folder = tmp_path_factory.mktemp("json")
    (folder / "a.json").write_text(json.dumps(records, indent=1), encoding)
    assert write_lines(folder / "a.jsonl", read_records(folder / "a.json")) == len(records)
    assert list(map(json.loads, (folder / "a.jsonl").read_bytes().splitlines())) == records


def test_a_truncated_list_is_refused_and_leaves_no_output(tmp_path):
    (tmp_path / "a.json").write_text('[{"a": 1}, {"a": 2}, {"a"')
    with pytest.raises(UserError, match=r"a\.json: broken JSON after 2 records"):
        write_lines(tmp_path / "a.jsonl", read_records(tmp_path / "a.json"))
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]
