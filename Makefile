PYTHON ?= python3
# The build of torch, such as cpu or cu126. Without it, pip takes the default one.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTEST = .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup
SHOWN = valid_f1|noisy.f1|amp|simulate|convert|label|patchify|model|train|evaluate

.PHONY: repro setup experiments test test-slow test-install test-gpu lint acceptance bench generated docs

repro: setup
	@test -e .git || { echo "DVC needs git: run 'git init && git add -A && git commit -m Start'"; exit 2; }
	.venv/bin/dvc repro

# Choose by the first metric, which is of validation. Then come the test's, and the parameters.
experiments:
	@dvc exp show --md --only-changed --drop '(?!(Experiment|State|seed|$(SHOWN))($$|\.\w+$$))'

setup: .venv/installed $(if $(TORCH),.venv/torch-$(TORCH))

# A build is installed before the rest, which would bring the default one.
.venv/torch-%: constraints.txt | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --constraint constraints.txt \
		--find-links $(TORCH_INDEX)/$*/torch/ "$$(grep '^torch==' constraints.txt)+$*"
	rm -f .venv/torch-*
	touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/bin/pip $(if $(TORCH),.venv/torch-$(TORCH))
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"stagewise needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m 'slow and not acceptance'

test-install: setup
	.venv/bin/pytest -m install

# It takes the Python that has the packages, and makes a venv only if there is none.
test-gpu:
	@$(PYTHON) -c 'import lightning, pytest, hypothesis, stagewise.training.loop' 2>/dev/null || $(MAKE) setup
	@$(PYTHON) -m benchmarks.gpu --check
	$(PYTHON) -m pytest -m gpu tests/devices tests/engine
	$(PYTHON) -m benchmarks.gpu

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

acceptance: setup
	.venv/bin/pytest -m acceptance -s tests/test_acceptance.py tests/test_rivals.py \
		tests/test_install.py
	.venv/bin/pytest -m acceptance -rs tests/cluster
	$(PYTEST) -m acceptance tests/engine tests/devices

# stages/, dvc.yaml and docs/parameters.md.
generated docs: setup
	.venv/bin/python -m stagewise.scaffold.generated

# All take over an hour. For some: make bench BENCHMARKS="xpoint.finder startup"
BENCHMARKS = startup training_rate contention precision processes xpoint.finder xpoint.depth \
	xpoint.scale xpoint.tracking xpoint.prediction xpoint.noise xpoint.particle_in_cell \
	tags_scale table_scale particles_scale masks.scale json_lines tuning

bench: setup
	$(if $(filter %prediction %noise %particle_in_cell,$(BENCHMARKS)),.venv/bin/dvc repro train)
	for name in $(BENCHMARKS); do echo "== $$name"; .venv/bin/python -m benchmarks.$$name || exit; done
