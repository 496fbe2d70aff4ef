PYTHON ?= python3
# The build of torch, such as cpu or cu126. Without it, pip takes the default one.
TORCH ?=
TORCH_INDEX ?= https://download.pytorch.org/whl
# DVC runs its stages with whichever python is first on PATH.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

PIP = .venv/bin/python -m pip --quiet
BUILD = --find-links $(TORCH_INDEX)/$(TORCH)/torch/ \
	"$$(grep -o '^torch==[0-9.]*' requirements.txt)+$(TORCH)"
# It goes by contents, as a swapped wheel may have the same name and an older date.
INSTALLED := .venv/pins-$(firstword $(shell cat requirements.txt $(wildcard vendor/*.whl) | cksum))

.PHONY: repro setup

repro: setup
	.venv/bin/dvc repro

setup: $(INSTALLED)$(TORCH:%=-%)

# pip would keep an installed stagewise that has the wheel's version number.
.venv/pins-%: | .venv/bin/pip
	rm -f .venv/pins-*
	$(PIP) --quiet uninstall --yes stagewise
	$(PIP) install --requirement requirements.txt $(if $(TORCH),$(BUILD))
	touch $(INSTALLED) $@

.venv/bin/pip:
	$(PYTHON) -m venv .venv
