# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
G2P := .downloads/g2p_en-2.1.0-py3-none-any.whl
PROGRAMS ?= 2000
NATIVE ?= 100
FILES ?= 5000
SEED ?= 1
JOBS ?= 2

.PHONY: demo test lint fuzz

demo: .venv/base $(G2P)
	OPENBLAS_NUM_THREADS=1 $(BIN)/python examples/g2p.py $(G2P)

# Many tests start Python afresh, which is slow without bytecode, and the workers use every core.
test: .venv/test $(G2P)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

fuzz: .venv/test
	$(BIN)/python -m tests.generated.fuzz --programs $(PROGRAMS) --native $(NATIVE) --seed $(SEED) --jobs $(JOBS)
	$(BIN)/python -m tests.damaged.fuzz --files $(FILES) --seed $(SEED)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test .venv/lint: .venv/%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# Only for the weights in it: the package is neither installed nor run.
$(G2P): | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --dest .downloads g2p-en==2.1.0
