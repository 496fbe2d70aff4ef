import re

import pytest
from ruamel.yaml import YAML

from stages import params
from stages.console import UserError
from stages.engine.training.options import Train
from stages.scaffold.params_file import TOP, all_sections
from stages.xpoint.project import SECTIONS
from tests.projects import REPO


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, name="train", section=Train):
        (tmp_path / "params.yaml").write_text(text)
        return params.load(name, section)

    return load


def test_values_are_read_as_dvc_reads_them(load):
    assert load("train: {lr: 3e-05}").lr == 3e-5
    assert load("convert: {pattern: no}", "convert", SECTIONS["convert"]).pattern == "no"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train: {batchsize: 4}",
            "train.batchsize is not a parameter; did you mean train.batch_size?",
        ),
        ("train: {lr: -1}", "train.lr cannot be -1: it should be greater than 0"),
        ("train: {lr: .nan}", "train.lr cannot be nan"),
        ("train: {batch_size: true}", "train.batch_size cannot be True"),
        ("train: {schedule: cosin}", "it should be 'cosine' or 'constant'"),
        ("train: 5", "train: expected `key: value` lines"),
        ("train:\n  lr: 1\n  lr: 2", "line 3: found duplicate key"),
        ("train:\n\tlr: 1", "line 2"),
        ("", "expected sections"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, message):
    with pytest.raises(UserError, match=rf"^params\.yaml.*{re.escape(message)}"):
        load(text)


def test_a_mistyped_section_is_an_error(load, tmp_path):
    (tmp_path / "dvc.yaml").write_text("stages: {train: {params: [seed, train]}}")
    with pytest.raises(UserError, match=r"seeed is not used in dvc\.yaml; did you mean seed"):
        load("seeed: 1\ntrain: {}")


def test_a_stage_does_not_check_another_stages_section(load):
    assert load("train: {lr: 0.5}\npatchify: {size: nonsense}").lr == 0.5


def test_the_repos_params_file_is_valid_and_lists_every_parameter():
    values = YAML(typ="safe", pure=True).load(REPO / "params.yaml")
    sections = all_sections(SECTIONS)
    values[TOP] = {key: value for key, value in values.items() if key not in sections}
    for name, section in sections.items():
        assert values[name].keys() == params.check(section, values[name]).model_dump().keys()
