import math
from datetime import date

import pandas as pd
import pytest
from hypothesis import given, strategies as st

from stagewise.tasks.table.cells import labels, parse


def one(text, kind, style):
    return parse(pd.Series([text], dtype="str"), kind, style)[0]


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("-12", -12, -12),
        ("1.234", 1.234, 1234),
        ("0,123", math.nan, 0.123),
        ("1,234.5", 1234.5, math.nan),
        ("1.234.567,5", math.nan, 1234567.5),
        ("1 234,5 €", math.nan, 1234.5),
        ("1'234.5", 1234.5, math.nan),
        ("12,34,567", 1234567, math.nan),
        ("($1,200.50)", -1200.5, math.nan),
        ("\N{MINUS SIGN}2,5E-2", math.nan, -0.025),
        ("12.5 %", 0.125, math.nan),
        *((it, math.nan, math.nan) for it in ("inf", "1e999", "1 2", "1-2", "e5", "$", "0x10")),
    ],
)
def test_a_number_is_read_in_the_styles_that_fit_it(text, point, comma):
    read = [one(text, "number", style) for style in ("point", "comma")]
    assert read == pytest.approx([point, comma], nan_ok=True)


@given(st.dates(date(1970, 1, 1), date(2060, 1, 1)))
def test_a_date_is_the_same_day_however_it_is_written(day):
    days = (day - date(1970, 1, 1)).days
    for style, forms in {
        "day_first": [
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d.%m.%Y",
            "%-d/%-m/%y",
            "%d %b %Y",
            "%d-%b-%y",
            "%B %-d, %Y",
            "%d%^b%Y",
            "%d%^b%y:00:00:00",
        ],
        "month_first": ["%m/%d/%Y", "%-m/%-d/%Y 12:00 AM", "%Y-%m-%dT02:00:00+02:00"],
    }.items():
        assert [one(day.strftime(form), "date", style) for form in forms] == len(forms) * [days]


@pytest.mark.parametrize(
    ("texts", "first"),
    [
        (["Oct-19", "Oct 2019", "October-2019", "2019Q4", "2019-Q4", "Q4 2019"], date(2019, 10, 1)),
        (["2019-W01", "2019W01"], date(2018, 12, 31)),
        (["2020-W53"], date(2020, 12, 28)),
    ],
)
def test_a_month_a_quarter_or_a_week_is_its_first_day(texts, first):
    assert {one(text, "date", "day_first") for text in texts} == {(first - date(1970, 1, 1)).days}


def test_what_is_no_date_is_not_guessed_at():
    for text in (
        "13/13/2020",
        "31/02/2020",
        "2020",
        "May",
        "monday",
        "12:30",
        "Market-12",
        "2019Q5",
        "2019-W60",
    ):
        assert math.isnan(one(text, "date", "day_first"))
    assert math.isnan(one("25/01/2020", "date", "month_first"))


def test_a_category_has_one_spelling():
    cells = pd.Series(["New  York", "NEW YORK", "2.0", "2", "2.05", "Cafe\u0301", "Caf\u00e9"])
    assert labels(cells).tolist() == ["new york", "new york", "2", "2", "2.05", "café", "café"]
