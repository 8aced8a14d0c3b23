# Each target installs its dependencies into .venv, so any target can run first in a fresh clone.
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
PYTEST_FLAGS ?= -n auto --maxprocesses 4
NUMERICAL_TESTS := $(addprefix tests/engine/test_,language.py ops.py random.py tape.py thread_group.py) \
	$(addprefix tests/,layers heads distributions optimizers training uncertainty metrics)

MNIST ?= data/mnist
SEED ?= 0

.PHONY: demo test lint gallery reference benchmark test-peers test-processors

demo: .venv/installed
	$(BIN)/nntrain fit configs/penguins.yaml
	$(BIN)/nntrain eval configs/penguins.yaml

# Many tests start a process, which would compile every module again if PYTHONDONTWRITEBYTECODE is set.
test: .venv/installed-test
	$(BIN)/python -m compileall -q nntrain
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Generates docs/config.md from the docstrings of the config specs.
reference: .venv/installed
	$(BIN)/python -m docs.reference

# Generates docs/gallery.md and its images. ONLY="NAME ..." selects experiments. Downloads MNIST if they require it.
gallery: .venv/installed
	$(if $(and $(filter data/mnist,$(MNIST)),$(filter digits lenet5,$(or $(ONLY),digits))),$(BIN)/nntrain data mnist -o $(MNIST))
	$(BIN)/python -m docs.gallery --mnist "$(MNIST)" --seed $(SEED) $(ONLY)

# Benchmarks nntrain against its peers. SECTIONS="NAME ..." selects sections. The lenet section requires MNIST.
benchmark: .venv/installed-test .venv/installed-peers
	$(BIN)/python benchmarks/run.py $(SECTIONS) $(addprefix --mnist ,$(wildcard $(MNIST)))

# Compares results with PyTorch and JAX, which are large dependencies.
test-peers: .venv/installed-test .venv/installed-peers
	$(BIN)/python -m pytest tests/peers

# Runs the numerical tests, compiled for AVX2 and for a processor without SIMD extensions. Requires x86-64.
test-processors: .venv/installed-test
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma $(BIN)/python -m pytest $(PYTEST_FLAGS) $(NUMERICAL_TESTS)
	NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES= $(BIN)/python -m pytest $(PYTEST_FLAGS) $(NUMERICAL_TESTS)

# Uses the first interpreter of the required version: PYTHON if it is set, then those on PATH, then uv's and pyenv's.
# A .venv of another version lacks this file, and is replaced.
$(BIN)/python$(PYTHON_VERSION):
	@for python in $(PYTHON) python$(PYTHON_VERSION) python3 "$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)" \
			"$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python"; do \
		case "$$("$$python" --version 2>/dev/null)" in "Python $(PYTHON_VERSION)."*) exec "$$python" -m venv --clear .venv;; esac; \
	done; \
	echo "nntrain requires Python $(PYTHON_VERSION), which was not found. Install it, or set PYTHON to its path." >&2; exit 1

.venv/installed: pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@ .venv/installed
