PYTHON ?= python3
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: repro setup

repro: setup
	.venv/bin/dvc repro

setup: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@
