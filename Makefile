PYTHON ?= python3
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTEST = .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
SHOWN = valid_f1|noisy.f1|amp|simulate|convert|label|patchify|model|train|evaluate

.PHONY: repro setup experiments test test-slow test-install lint acceptance bench generated docs

repro: setup
	@test -e .git || { echo "DVC needs git: run 'git init && git add -A && git commit -m Start'"; exit 2; }
	.venv/bin/dvc repro

# Choose by the first metric, which is of validation. Then come the test's, and the parameters.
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

test-slow: setup
	$(PYTEST) -m 'slow and not acceptance'

test-install: setup
	.venv/bin/pytest -m install

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

acceptance: setup
	.venv/bin/pytest -m acceptance -s tests/test_acceptance.py tests/test_rivals.py \
		tests/test_install.py
	$(PYTEST) -m acceptance tests/engine

# dvc.yaml and docs/parameters.md.
generated docs: setup
	.venv/bin/python -m stages.scaffold.generated

# All take over an hour. For some: make bench BENCHMARKS="xpoint.finder startup"
BENCHMARKS = startup training_rate contention precision processes xpoint.finder xpoint.depth \
	xpoint.scale xpoint.tracking xpoint.prediction xpoint.noise xpoint.particle_in_cell \
	tags_scale table_scale particles_scale json_lines

bench: setup
	$(if $(filter %prediction %noise %particle_in_cell,$(BENCHMARKS)),.venv/bin/dvc repro train)
	for name in $(BENCHMARKS); do echo "== $$name"; .venv/bin/python -m benchmarks.$$name || exit; done
