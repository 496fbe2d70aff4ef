"""The parameters that say what a table file cannot, for any task that reads one."""

from typing import Annotated

from pydantic import Field

Header = Annotated[
    bool | list[str],
    Field(
        description="For a file without a header: false numbers its columns from 1, and a list "
        "names them."
    ),
]
Backslashes = Annotated[
    bool, Field(description='Whether \\" stands for a quotation mark in CSV, as Spark writes it.')
]
Encoding = Annotated[
    str | None,
    Field(description="The encoding of a text file that is not Unicode or cp1252, such as cp1251."),
]
