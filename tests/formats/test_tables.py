import csv
import io

from hypothesis import given, strategies as st

from stagewise.io.tables import save_table, saved_rows


@given(st.lists(st.text("=+-@'\" \t\r\n,a1.é"), min_size=1, max_size=4))
def test_text_comes_back_whole_and_no_spreadsheet_would_run_it(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    save_table(path, ["=name", "score"], ([name, -1.5e-9] for name in names))
    with path.open(encoding="utf-8", newline="") as stream:
        assert [row["=name"] for row in saved_rows(stream)] == names
        stream.seek(0)
        header, *rows = csv.reader(stream)
    assert header == ["'=name", "score"]
    assert {score for _, score in rows} == {"-1.5e-09"}
    for name, _ in rows:
        assert not name.lstrip().startswith(tuple("=+-@")) or not {*name[1:]} - {*"-1.,' "}


def test_a_number_is_no_formula(capsys):
    numbers = ["-1.2E-05", "-.5", "+3", "-1,5", "-1,234.50", "-1 234", "-12%", "-$5", "-inf", "-"]
    formulas = ["-1+1", "+A1", "-1e", "+49 170 5", "-2*A1", "=1", "@a", "'-1", "-1\n=2"]
    save_table(None, ["cell"], ([it] for it in numbers + formulas))
    _, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert [cell for (cell,) in rows] == numbers + [f"'{it}" for it in formulas]
    assert [*saved_rows(io.StringIO("cell\n'-.5\n"))] == [{"cell": "-.5"}]  # as 0.3.0 wrote it
