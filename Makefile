# Each target sets up .venv first, if it has to.
#   make train CONFIG=cifar100_gmcem EXTRAS=tfds,cuda ARGS=--config.seed=1
PYTHON ?= python3
CONFIG ?= small_gmcem_warp
EXTRAS ?= tfds,formats

BIN := .venv/bin
comma := ,

.PHONY: install train test lint docs

install: $(addprefix .venv/installed-,$(subst $(comma), ,$(EXTRAS)))

train: install
	$(BIN)/python -m launch.train --config=$(CONFIG) $(ARGS)

test: .venv/installed-test
	BDA_JAX_TEST_QUICK=$(if $(ARGS),,1) $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-docs
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: add PYTHON=python3.12, for example.")'
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
