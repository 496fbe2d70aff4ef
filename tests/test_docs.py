"""The manual against the code."""

import re
import shlex

import pytest
from ruamel.yaml import YAML

from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import flat
from stagewise.core.project import stock_tasks
from stagewise.scaffold.generated import generated
from stagewise.scaffold.params_file import all_sections, fill, parse_assignments
from tests.projects import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def settings_in(page):
    """Those of each command and of each piece of params.yaml."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            if re.search(r" (-S|--set) ", line):
                words = shlex.split(line, comments=True)
                flags = (n for n, word in enumerate(words) if word in ("-S", "--set"))
                settings = [words[n + 1] for n in flags]
                is_sweep = "--queue" in words  # of which the first values stand for all
                yield [it.partition(",")[0] for it in settings] if is_sweep else settings
    for block in blocks(page, "yaml"):
        sections = YAML(typ="safe").load(block).items()
        yield flat(dict(sections), depth=2)


def fits(task, values):
    try:
        sections = all_sections(task)
        typed = isinstance(values, list)
        fill(task, sections, parse_assignments(values, sections) if typed else values)
    except UserError:
        return False
    return True


@pytest.mark.parametrize("name", generated())
def test_a_generated_file_is_fresh(name):
    assert (REPO / name).read_text() == generated()[name], "run `make generated`"


def test_every_setting_in_the_docs_is_valid():
    everything = [values for page in PAGES for values in settings_in(page)]
    assert any("mask" in str(it) for it in everything)  # the preset is among them
    assert [it for it in everything if not any(fits(task, it) for task in stock_tasks())] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]
