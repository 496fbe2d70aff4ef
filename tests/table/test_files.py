"""Tables in each format and layout, as other programs write them."""

import json
import uuid
from datetime import date, time
from decimal import Decimal
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given, settings, strategies as st

from stagewise.core.console import Question, UserError
from stagewise.io.text import Dialect
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import open_new_rows, open_source
from tests.projects import in_this_process, refusal, script, stagewise, table
from tests.saving import LAYOUTS, TEXTS, options_for, saved

RNG = np.random.default_rng(0)
SITES = pd.DataFrame(
    {
        "size": RNG.normal(10, 2, 60).round(2),
        "site": np.repeat(["east", "north", "south"], 20),
        "count": RNG.integers(20, 50, 60),
        "target": RNG.choice(["no", "yes"], 60),
    }
)
REGIONS = SITES.assign(target=np.resize(["NA", "EU", "AS"], 60))


def read(path, **options):
    """Give each column's type and reason, and the values as the model is to get them."""
    settings = Convert(source=str(path), **options)
    with open_source(settings) as opened:
        columns = Columns(opened, settings)
        kinds = {it: f"{kind} {columns.reasons[it]}".strip() for it, kind in columns.kinds.items()}
        used = (it for it, kind in columns.kinds.items() if kind != "ignored")
        return kinds, {name: columns.values(name).tolist() for name in used}


ROWS = st.tuples(
    st.none() | st.floats(-1e9, 1e9).map(lambda it: round(it, 4)),
    st.integers(-(10**12), 10**12),
    st.none() | TEXTS,
    st.dates(pd.Timestamp(1950, 1, 1).date(), pd.Timestamp(2100, 1, 1).date()),
    st.integers(-(10**6), 10**6),
    st.booleans(),
)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(st.lists(ROWS, min_size=3, max_size=9))
def test_what_pandas_writes_reads_back_as_the_same_values(tmp_path_factory, layout, rows):
    x, whole, text, day, seconds, target = map(list, zip(*rows, strict=True))
    frame = pd.DataFrame({"x": np.array(x, float), "whole": whole, "text": text})
    frame = frame.assign(day=pd.to_datetime(day), took=pd.to_timedelta(seconds, "s"), target=target)
    path = saved(frame, tmp_path_factory.mktemp("table"), layout)
    types = dict.fromkeys(["x", "whole", "took"], "number") | {"text": "category", "day": "date"}
    _, values = read(path, types=types, **options_for(layout, frame))
    assert values["x"] == pytest.approx(frame.x.tolist(), nan_ok=True)
    assert values["whole"] == whole
    assert values["text"] == [" ".join((it or "").casefold().split()) for it in text]
    assert values["day"] == [(it - pd.Timestamp(0).date()).days for it in day]
    in_days = layout.endswith("xlsx")  # for there pandas writes a plain number
    assert values["took"] == pytest.approx([it / 86_400 if in_days else it for it in seconds])
    assert values["target"] == [str(it).lower() for it in target]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_types_and_rows(converted, tmp_path, layout):
    expected, path = converted(SITES), saved(SITES, tmp_path, layout)
    done = converted(path.name, **options_for(layout, SITES))
    assert done.columns == expected.columns
    assert np.array_equal(done.rows["train"], expected.rows["train"])


def test_a_file_without_a_header_is_told_how_to_name_or_number_its_columns(converted):
    text = SITES.to_csv(header=False, index=False)
    for first in ("", "0,a,0,no\n"):
        with pytest.raises(UserError, match=r"set convert\.header to false"):
            converted(first + text)
    done = converted(text, header=False, target=4)
    assert (list(done.columns), len(done.splits)) == (["1", "2", "3"], 60)
    with pytest.raises(
        UserError, match=r"has 4 columns and no header, but convert\.header gives 2"
    ):
        converted(text, header=["a", "target"])
    with pytest.raises(Question, match=r"looks like a row\n.*convert\.header: false"):
        converted(text, target=str(SITES["count"][0]))  # a cell that passes for a name
    names = ["3", "1", "7", "2"]
    named = SITES.set_axis(names, axis=1)
    assert len(converted(named, target=2, header=names).splits) == 60


def test_a_decimal_comma_is_not_taken_for_a_row_name(converted):
    lines = (f"{n},{n % 7},5,{'ab'[n % 2]}" for n in range(40))
    with pytest.raises(UserError, match="has 4 cells under 3 columns"):
        converted("\n".join(["id,x,target", *lines]))


def test_backslashes_need_their_parameter_and_spare_paths_and_nulls(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        'x,target\n"say \\"hi\\", \\\\",a\nC:\\temp,b\n\\N,a\n"5\\"",b\n'
    )
    with pytest.raises(UserError, match=r"line 2: .*set convert\.backslashes"):
        read(path)
    _, values = read(path, backslashes=True, types={"x": "category"})
    assert values["x"] == ['say "hi", \\', "c:\\temp", "", '5"']


@pytest.mark.parametrize("layout", ["a.parquet", "a.xlsx", "lines.jsonl"])
def test_in_a_typed_file_na_is_text_and_only_null_is_missing(tmp_path, layout):
    path = saved(REGIONS.assign(target=REGIONS.target.mask(REGIONS.index < 3)), tmp_path, layout)
    assert read(path)[1]["target"] == ["na", "eu", "as"] * 19
    assert read(path, missing=["NA"])[1]["target"] == ["eu", "as"] * 19


@pytest.mark.parametrize("layout", ["a.parquet", "a.xlsx", "lines.jsonl"])
def test_the_decimal_mark_is_for_text_and_leaves_typed_numbers_alone(tmp_path, layout):
    path = saved(SITES.assign(size=1.234, price="1.234"), tmp_path, layout)
    _, values = read(path, decimal="comma")
    assert (values["size"][0], values["price"][0]) == (1.234, 1234)


def test_a_workbook_may_have_whole_numbers_among_text_with_a_decimal_comma(tmp_path):
    path = saved(SITES.assign(size=[2, "2,5"] * 30), tmp_path, "a.xlsx")
    assert read(path)[1]["size"] == [2, 2.5] * 30


def test_parquets_types_have_their_values(tmp_path):
    count = np.arange(60)
    columns = {
        "bytes": pa.array([it.encode() for it in SITES.site]),
        "coded": pa.array([it.encode() for it in SITES.site]).dictionary_encode(),
        "raw": pa.array([bytes([255, n % 2]) for n in count], pa.binary(2)),
        "uuid": pa.array([uuid.UUID(int=2**127 + n).bytes for n in range(60)], pa.uuid()),
        "price": pa.array([Decimal(1000 + n) / 1000 for n in range(60)], pa.decimal128(9, 3)),
        "took": pa.array(count * 1500, pa.duration("ms")),
        "clock": pa.array([time(1, n) for n in count]),
        "zip": pa.array([str(10_115 + n % 4) for n in count]),
        "list": pa.array([[n] for n in count]),
        "nested": pa.array([{"bytes": bytes([n])} for n in count]),
        "weight": pa.array([f"{n} kg" for n in count]),
        "nothing": pa.nulls(60),
        "target": pa.array(SITES.target),
    }
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    kinds, values = read(tmp_path / "a.parquet")
    assert values["bytes"] == values["coded"] == SITES.site.tolist()
    assert values["raw"] == ["0xff00", "0xff01"] * 30
    assert values["price"] == pytest.approx(1 + count / 1000)
    assert values["took"] == (count * 1.5).tolist()
    assert values["clock"] == (3600 + 60 * count).tolist()
    assert kinds["zip"] == "category stored as text"
    assert kinds["weight"].strip() == "text"
    assert {name: it for name, it in kinds.items() if it.startswith("ignored")} == {
        "uuid": "ignored an id",
        **dict.fromkeys(["list", "nested"], "ignored lists or objects"),
        "nothing": "ignored empty",
    }


def test_pandas_notes_in_parquet_give_a_counting_index_and_categories_of_numbers(tmp_path):
    frame = SITES.assign(zip=pd.Categorical([10_115, 80_331] * 30))
    path = saved(frame.set_index(pd.RangeIndex(1900, 2020, 2, name="year")), tmp_path, "a.parquet")
    kinds, values = read(path)
    assert kinds["zip"].startswith("category")
    assert values["year"] == list(range(1900, 2020, 2))


def test_a_date_that_stands_for_never_is_a_date(tmp_path):
    path = saved(SITES.assign(end=["1970-01-02", "9999-12-31"] * 30), tmp_path, "plain.csv")
    assert read(path)[1]["end"][:2] == [1, (date.max - date(1970, 1, 1)).days]


def test_a_json_part_may_lack_a_key(tmp_path):
    (tmp_path / "part-0.json").write_text('{"target": "a"}\n' * 2)
    (tmp_path / "part-1.json").write_text('{"target": "b", "x": "c"}\n' * 2)
    assert read(tmp_path)[1] == {"target": list("aabb"), "x": ["", "", "c", "c"]}


def test_to_be_predicted_a_record_needs_each_key_that_training_never_lacked(tmp_path):
    def sizes(*records, sparse=()):
        (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        dialect = Dialect(answers=["target"], sparse=sparse)
        with open_new_rows(path, ["site", "size"], dialect) as opened:
            return opened["size"].tolist()

    whole, lacking = {"site": "east", "size": 2}, {"site": "east"}
    assert sizes(whole, lacking | {"size": None}) == ["2", ""]
    assert sizes(whole, lacking, sparse=["size"]) == ["2", ""]
    with pytest.raises(UserError, match="line 2: has no size, which the model needs"):
        sizes(whole, lacking)
    with pytest.raises(UserError, match=r"line 2: has no size.* but has size_m"):
        sizes(whole, lacking | {"size_m": 2}, sparse=["size"])
    with pytest.raises(UserError, match="has no column 'size'"):
        sizes(lacking | {"size_m": 2})


def test_cells_are_stripped_for_the_model_and_kept_as_written_for_the_echo(tmp_path):
    (path := tmp_path / "a.csv").write_text("site,size\n east  ,2 \n")
    with open_new_rows(path, ["site"], Dialect()) as opened:
        (stripped,), (written,) = opened.chunks(), opened.chunks(as_written=True)
        assert [opened["site"].item(), stripped["size"].item()] == ["east", "2"]
        assert [written["site"].item(), written["size"].item()] == [" east  ", "2 "]


def test_a_target_has_hugging_faces_class_names_and_minus_one_is_unlabelled(converted, tmp_path):
    codes = pa.Table.from_pandas(SITES.assign(target=np.resize([0, 1, 1, -1], 60)))
    features = {"target": {"names": ["stays", "leaves"], "_type": "ClassLabel"}}
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(codes.replace_schema_metadata(noted), tmp_path / "a.parquet")
    done = converted("a.parquet")
    assert (done.manifest["target"]["classes"], len(done.splits)) == (["leaves", "stays"], 45)
    assert done.manifest["target"]["shares"][0] == pytest.approx(2 / 3, abs=0.03)


def test_a_named_encoding_is_used_and_kept_for_predict(converted, tmp_path):
    frame = SITES.assign(target=np.resize(["да", "нет"], 60))
    frame.to_csv(tmp_path / "b.csv", index=False, encoding="cp1251")
    manifest = converted("b.csv", encoding="cp1251").manifest
    assert (manifest["target"]["classes"], manifest["encoding"]) == (["да", "нет"], "cp1251")


def test_merged_cells_have_their_value_and_a_merged_remark_is_no_row(tmp_path):
    SITES.set_index(["site", "count"]).to_excel(tmp_path / "a.xlsx", startrow=1)
    sheet = (book := openpyxl.load_workbook(tmp_path / "a.xlsx")).active
    for row in (1, 63):
        sheet[f"A{row}"] = "Survey of 2024"
        sheet.merge_cells(f"A{row}:D{row}")
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx")[1] == SITES.to_dict("list")


def test_formulas_without_values_and_errors_are_named_as_such(tmp_path):
    path = saved(SITES.assign(area="=A2*A2", rate="#DIV/0!"), tmp_path, "a.xlsx")
    kinds, _ = read(path)
    assert kinds["area"] == "ignored formulas with no stored values"
    assert kinds["rate"] == "ignored errors such as #N/A"
    with pytest.raises(UserError, match=r"target area .*\(formulas with no stored values\)"):
        read(path, target="area")


def test_partitions_give_their_column_and_rows_name_their_part(converted, tmp_path):
    SITES.to_parquet(tmp_path / "parts", partition_cols="site", basename_template="{i}.parquet")
    assert read(tmp_path / "parts")[1] == SITES.to_dict("list")
    converted("parts")
    last = table((tmp_path / "data/rows/splits.csv").read_text())[-1]
    assert (last["file"], last["row"]) == ("site=south/0.parquet", "20")
    SITES.assign(more=1).to_parquet(tmp_path / "parts/site=south/1.parquet")
    with pytest.raises(UserError, match=r"south/1\.parquet: only one of it and .* has more"):
        read(tmp_path / "parts")


def test_json_columns_must_be_of_one_length_and_may_be_long(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"x": [1, 2, 3], "target": [1, 2]}))
    with pytest.raises(UserError, match="target has 2 values, and x has 3"):
        read(path)
    path.write_text(json.dumps({"x": ["a" * 2**20] * 17, "target": [0.5] * 17}))
    assert read(path, types={"x": "ignored"})[1] == {"target": [0.5] * 17}


@pytest.mark.slow
def test_predict_reads_as_training_did_and_echoes_numbers_as_they_are(tmp_path):
    frame = REGIONS.assign(site=REGIONS.target)[["target", "size", "site"]]
    frame["took"] = pd.to_timedelta(np.arange(60), "h")
    frame.to_csv(tmp_path / "a.csv", header=False, index=False)
    given = "convert.header=false", "convert.target=1", "convert.not_missing=[NA]", "train.lr=0.03"
    root, run = tmp_path / "project", partial(in_this_process, cwd=tmp_path / "project")
    sets = (f"--set={it}" for it in (*given, "convert.types={3: category}", "train.max_epochs=30"))
    stagewise("init", root, "--task=table", "--data", tmp_path / "a.csv", *sets)
    run(script("table.convert").main)
    run(script("train").main)
    (tmp_path / "new").mkdir()
    rows = "-1.2E-05,NA", "-.5 ,EU", "10,NA", "10,EU"
    (tmp_path / "new/a.csv").write_text("".join(f"{row},0:00:05\n" for row in rows))
    done = stagewise("predict", root / "models/model.pt", tmp_path / "new")
    rows = table(done.stdout)
    assert [it["2"] for it in rows[:2]] == ["-1.2E-05", "-.5 "]
    assert [it["prediction"] for it in rows[2:]] == ["NA", "EU"]
    out = "--out", tmp_path / "new/a.csv"
    assert "among the inputs" in refusal(
        "predict", root / "models/model.pt", tmp_path / "new", *out
    )


def test_jan_19_is_a_month_unless_its_numbers_run_as_days_do(tmp_path):
    months, days = (pd.date_range("2019-01-01", periods=60, freq=step) for step in ("MS", "D"))
    frame = SITES.assign(month=months.strftime("%b-%y"), day=days.strftime("%b-%d"))
    frame.to_csv(tmp_path / "a.csv", index=False)
    kinds, values = read(tmp_path / "a.csv")
    assert values["month"] == (months - pd.Timestamp(0)).days.tolist()
    assert kinds["day"] != "date"
