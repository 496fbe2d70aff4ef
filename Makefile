PYTHON ?= python3
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Tests run side by side, where more threads would only contend.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
SHOWN = f1|noisy.f1|loss|amp|simulate|convert|label|patchify|model|train|evaluate

.PHONY: repro setup experiments test test-install lint acceptance bench

repro: setup
	@test -e .git || { echo "DVC needs git: run 'git init && git add -A && git commit -m Start'"; exit 2; }
	.venv/bin/dvc repro

# The main metrics, and the parameters that differ.
experiments:
	@dvc exp show --md --only-changed --drop '(?!(Experiment|State|seed|$(SHOWN))($$|\.\w+$$))'

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"stagewise needs Python 3.11 or newer: try make PYTHON=python3.12")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: setup
	$(PYTEST)

test-install: setup
	.venv/bin/pytest -m install

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

acceptance: setup
	.venv/bin/pytest -m acceptance -s tests/test_acceptance.py tests/test_install.py
	$(PYTEST) -m acceptance tests/engine

bench: setup
	.venv/bin/dvc repro patchify
	.venv/bin/python benchmarks/precision.py
	.venv/bin/python -m benchmarks.tags_scale
	.venv/bin/python -m benchmarks.table_scale
	.venv/bin/python -m benchmarks.particles_scale
	test -z "$$STAGEWISE_TEST_DATA" || \
		.venv/bin/python -m benchmarks.json_lines "$$STAGEWISE_TEST_DATA/mesh/cohen2006.jsonl.gz"
