"""Small files of JSON and YAML that stand for values too deep or too large to walk."""

import json

import pytest
from ruamel.yaml import YAML

from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import parse_yaml, stages_around
from stagewise.core.files import Format
from stagewise.core.nesting import parse_json
from stagewise.tasks.particles.metadata import Metadata
from tests.projects import Project, call, refusal, stagewise


def nested(depth):
    return "[" * depth + "]" * depth


def layers(first, later, count):
    """Make anchors, each of which uses the one before it where `later` has a `*`."""
    lines = [f"a{n + 1}: &a{n + 1} {later.replace('*', f'*a{n}')}" for n in range(count)]
    return "\n".join([f"a0: &a0 {first}", *lines, ""])


TOO_MANY = "its aliases stand for more than 1,000,000 characters"
BOMB = layers("[x]", "[*, *, *, *]", 30)
BAD_YAML = {
    "deep": (f"a: {nested(50)}", "nested more than 50 deep"),
    "bottomless": ("- " * 5000, "nested more than 50 deep"),
    "deep by aliases": (layers("[x]", "[*]", 60), "nested more than 50 deep"),
    "aliases": (BOMB, TOO_MANY),
    "merges": (layers("{x: 1}", "{<<: [*, *, *, *]}", 20), TOO_MANY),
    "a long text": (layers("x" * 2000, f"[{'*, ' * 600}]", 1), TOO_MANY),
    "itself": ("b: 1\na: &a {b: [*a]}", "line 2: an alias contains itself"),
    "merges itself": ("a: &a {<<: *a}", "line 1: an alias contains itself"),
    "no date": ("a: 2025-13-01", "month must be"),
}


@pytest.mark.parametrize(("text", "cause"), BAD_YAML.values(), ids=BAD_YAML)
def test_yaml_past_a_limit_is_refused_by_name(text, cause):
    with pytest.raises(UserError, match=rf"^my\.yaml[:,] {cause}"):
        parse_yaml(text, "my.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "base: &base {lr: 3e-05, tags: &tags [no, b]}\nmine: {<<: *base, lr: 1, more: *tags}",
        "%YAML 1.1\n---\na: [no, 010]",
        f"a: {nested(49)}",
        "# nothing",
    ],
)
def test_ordinary_anchors_and_merges_are_read_as_the_library_reads_them(text):
    assert parse_yaml(text, "my.yaml") == YAML(typ="safe", pure=True).load(text)


def test_json_is_read_up_to_its_limit():
    assert parse_json(nested(200)) == json.loads(nested(200))
    with pytest.raises(ValueError, match="nested more than 200 deep"):
        parse_json(nested(201))


@pytest.mark.parametrize("depth", [300, 100_000])
@pytest.mark.parametrize(
    "read", [Format("any", 1).read_json, Metadata, lambda path: stages_around(path.parent)]
)
def test_a_deep_json_file_is_refused_by_name(tmp_path, read, depth):
    (tmp_path / "dvc.yaml").write_text("vars: [deep.json]")
    (tmp_path / "deep.json").write_text(f'{{"a": {nested(depth)}}}')
    with pytest.raises(UserError, match=r"deep\.json: .*nested more than 200 deep"):
        read(tmp_path / "deep.json")


def test_init_refuses_a_deep_record_or_setting(tmp_path):
    (tmp_path / "rows.jsonl").write_text(f'{{"target": 1, "x": {nested(5000)}}}\n')
    message = refusal("init", "new", "--task=table", "--data=rows.jsonl", cwd=tmp_path)
    assert "rows.jsonl, line 1: the record is nested more than 200 deep" in message
    setting = f"--set=runtime.logger_kwargs={BOMB}"
    assert f"logger_kwargs: {TOO_MANY}" in refusal("init", "new", setting, cwd=tmp_path)


@pytest.mark.parametrize("depth", [700, 5000])
def test_a_cell_of_deep_json_is_refused_with_its_line(stage, tmp_path, depth):
    rows = [f"text number {number},a" for number in range(30)]
    (tmp_path / "cells.csv").write_text("\n".join(["text,labels", *rows, f"x,{nested(depth)}"]))
    with pytest.raises(UserError, match=r"cells\.csv, line 32: .*nested more than 200 deep"):
        stage("tags.convert", source="cells.csv", text="text", labels="labels", id=None)


def test_commands_name_the_file_of_a_project_that_is_past_a_limit(tmp_path):
    project = Project(tmp_path / "blank")
    stagewise("init", project.root, "--task=blank")
    for name in ("params.yaml", "dvc.yaml"):
        with (project.root / name).open("a") as file:
            file.write(BOMB)
        assert f"{name}: {TOO_MANY}" in project.run_here("train", status=2).stderr
        assert f"{name}: {TOO_MANY}" in refusal("upgrade", cwd=project.root)
        call("git", "checkout", name, cwd=project.root)


@pytest.mark.parametrize(
    "name", ["dvc.lock", "params.yaml", "metrics/eval.json", "metrics/schema.json"]
)
def test_the_check_fails_on_a_file_past_a_limit_and_names_it(project, name):
    is_json = name.endswith(".json")
    (project.root / name).write_text(nested(100_000) if is_json else BOMB)
    report = stagewise("report", "--check", cwd=project.root, status=1).stdout
    assert f"`{name}` cannot be read" in report
    assert ("nested more than 200 deep" if is_json else TOO_MANY) in report
