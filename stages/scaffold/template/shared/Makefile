PYTHON ?= python3
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
SHOWN = @SHOWN@

.PHONY: repro setup experiments

repro: setup
	.venv/bin/dvc repro

# Choose by the first metric, which is of validation. Then come the test's, and the parameters.
experiments:
	@dvc exp show --md --only-changed --drop '(?!(Experiment|State|seed|$(SHOWN))($$|\.\w+$$))'

setup: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@
