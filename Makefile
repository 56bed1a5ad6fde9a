PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The tests read Transformer Engine's Python source. In site-packages, its bare wheel would break `import peft`.
TE_WHEEL := $(VENV)/transformer-engine
# The tests also run ZeRO-3 on the release that Intel's fork for Gaudi is built on.
OLD_DEEPSPEED := $(VENV)/old-deepspeed

.PHONY: install demo test test-fast test-slow lint perf

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	rm -rf $(TE_WHEEL) $(OLD_DEEPSPEED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --target $(TE_WHEEL) transformer-engine
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLD_DEEPSPEED) deepspeed==0.16.1
	touch $@

demo: install
	@PATH="$(CURDIR)/$(BIN):$$PATH" scripts/demo.sh

# Each worker has one torch thread. The tests start many processes, which should not each compile the package again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4

test: test-fast test-slow

test-fast: install
	$(PYTEST) -m "not slow"

# A file's tests stay on one worker, since they share fixtures such as the Slurm cluster.
test-slow: install
	$(PYTEST) -m slow --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	.ci/check-shell

perf: install
	$(BIN)/python perf/scorer.py
	$(BIN)/python perf/loader.py
	$(BIN)/python perf/throughput.py
