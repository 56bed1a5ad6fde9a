PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The tests read Transformer Engine's Python source. In site-packages, its bare wheel would break `import peft`.
TE_WHEEL := $(VENV)/transformer-engine

.PHONY: install demo test lint perf

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	rm -rf $(TE_WHEEL)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --target $(TE_WHEEL) transformer-engine
	touch $@

demo: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" scripts/demo.sh

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/check-shell

perf: install
	$(BIN)/python perf/scorer.py
	$(BIN)/python perf/loader.py
	$(BIN)/python perf/throughput.py
