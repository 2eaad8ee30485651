# Every target sets up .venv first. To choose its interpreter: make demo PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
FRAMEWORKS := .venv/.frameworks
PEERS := .venv/.peers
BUILT := .venv/.built

# A module with a .pxd file is compiled in place, where a stale build would hide an edit. The folders
# count too, as their times change when a file is removed.
DECLARATIONS := $(shell find evbus sinks -name '*.pxd')
FOLDERS := $(shell find evbus sinks -type d ! -name __pycache__)

# Python compiles the few modules that are used as they load, which is quicker than pip doing all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE
# A file's tests share jobs and servers. Many wait for child processes, hence a third worker.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile
# The tests that also run on the source as it is.
CORE := $(foreach name,steps events values meters timing passes late_points names random_programs \
	random_nesting contexts merging lines,$(wildcard tests/*/test_$(name).py))

.PHONY: demo compile test test-pure test-frameworks test-older-frameworks test-gpu test-pythons test-versions lint bench bench-gpu

demo: $(BUILT)
	$(BIN)/evbus demo

compile: $(BUILT)

test: lint $(BUILT)
	$(PYTEST)

test-pure: $(INSTALLED)
	EVBUS_COMPILED=0 $(PYTEST) $(CORE)

test-frameworks: $(FRAMEWORKS) $(BUILT)
	$(PYTEST) tests/frameworks

test-older-frameworks: $(FRAMEWORKS) $(BUILT)
	.ci/older-frameworks

test-gpu: $(BUILT)
	$(BIN)/pytest -m gpu -rs tests/device/test_gpu.py

test-pythons: $(INSTALLED)
	.ci/pythons 3.10 3.12 3.13

# watch goes first: in torch 2.1, compiling anything turns off the hooks of all optimizers.
test-versions:
	TESTS="tests/watch $(CORE) tests/loop/test_compile.py tests/ranks/test_ranks.py \
		tests/device/test_dtensors.py" .ci/versions $(VERSIONS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(PEERS) $(BUILT)
	mkdir -p build
	$(BIN)/python -m benchmarks --json build/benchmarks.json --chart docs/benchmarks.svg

bench-gpu: $(BUILT)
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.tensors

$(INSTALLED): pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	EVBUS_COMPILED=0 $(INSTALL) -r requirements-dev.txt -e .
	touch $@

# Only what has changed is compiled again. With no compiler this warns, unless EVBUS_COMPILED=1.
$(BUILT): $(INSTALLED) setup.py $(DECLARATIONS) $(DECLARATIONS:.pxd=.py) $(FOLDERS)
	$(if $(filter setup.py,$?),rm -rf build/c)
	find evbus sinks -name '*.so' -delete
	EVBUS_COMPILED=$(filter 1,$(EVBUS_COMPILED)) $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# MMEngine imports yapf, whose first import writes a cache that a test worker could read half-written.
$(FRAMEWORKS): $(INSTALLED) requirements-frameworks.txt
	$(INSTALL) -r requirements-frameworks.txt
	$(INSTALL) --no-deps catalyst==22.4
	$(BIN)/python -c "import yapf"
	touch $@

$(PEERS): $(INSTALLED) requirements-bench.txt requirements-frameworks.txt
	$(INSTALL) -r requirements-bench.txt
	touch $@
