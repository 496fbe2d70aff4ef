PYTHON ?= python3
# The build of torch, such as cpu or cu126. Without it, pip takes the default one.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
SHOWN = @SHOWN@

.PHONY: repro setup experiments

repro: setup
	.venv/bin/dvc repro

# Choose by the first metric, which is of validation. Then come the test's, and the parameters.
experiments:
	@dvc exp show --md --only-changed --drop '(?!(Experiment|State|seed|$(SHOWN))($$|\.\w+$$))'

setup: .venv/installed $(if $(TORCH),.venv/torch-$(TORCH))

# A build is installed before the rest, which would bring the default one.
.venv/torch-%: requirements.txt | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --no-deps \
		--find-links $(TORCH_INDEX)/$*/torch/ "$$(grep '^torch==' requirements.txt)+$*"
	rm -f .venv/torch-*
	touch $@

# pip would keep an installed stagewise that has the wheel's version number.
.venv/installed: requirements.txt $(wildcard vendor/*) | .venv/bin/pip $(if $(TORCH),.venv/torch-$(TORCH))
	.venv/bin/python -m pip uninstall --quiet --quiet --yes stagewise
	.venv/bin/python -m pip install --quiet --requirement requirements.txt
	touch $@

.venv/bin/pip:
	$(PYTHON) -m venv .venv
