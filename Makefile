BIN := .venv/bin
# With BIN=<a folder with python>, a target uses that environment as it is, and installs nothing.
ENVIRONMENT := $(if $(filter .venv/bin,$(BIN)),install)
CENSUS_VENV := build/census/venv
CENSUS_BIN := $(if $(ENVIRONMENT),$(CENSUS_VENV)/bin,$(BIN))
OLDEST_VENV := build/oldest/venv
# A test runs Megatron's own make, which must not inherit this one's options.
PYTEST := MAKEFLAGS= OMP_NUM_THREADS=1 $(BIN)/python -m pytest
ON_TWO_CORES := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install quickstart lint quick quick-tests test all-tests reference census oldest gpu-emulated gpu gpu-wheels readers slurm

install: .venv/installed

.venv/installed: pyproject.toml tools/install.sh
	bash tools/install.sh
	touch $@

quickstart: $(ENVIRONMENT)
	$(BIN)/python examples/quickstart/run.py

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Lint runs beside the tests, which are in one process, since each further worker would import torch twice more.
quick: $(ENVIRONMENT)
	$(MAKE) --no-print-directory -j 2 lint quick-tests

# tests/quick.txt has a file or a test on each line. pytest refuses to start if one of them no longer exists.
quick-tests: $(ENVIRONMENT)
	$(PYTEST) -q @tests/quick.txt

# Lint runs beside the tests here too, as mypy uses one core.
test: $(ENVIRONMENT)
	$(MAKE) --no-print-directory -j 2 lint all-tests

# This includes gpu-emulated's tests.
all-tests: $(ENVIRONMENT)
	$(PYTEST) $(ON_TWO_CORES)

# Writes docs/reference/ from the flags, the families and the launchers.
reference: $(ENVIRONMENT)
	$(BIN)/python -m tools.reference

# Without --gpu, these tests run on an emulated GPU.
gpu-emulated: $(ENVIRONMENT)
	$(PYTEST) $(ON_TWO_CORES) tests/gpu

# STAGES chooses among the stages. The default is all of them.
gpu: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.gpu $(STAGES)

# Holds an export to transformers 4.57 and llama.cpp's converter, in an environment of their own.
readers: $(ENVIRONMENT)
	$(BIN)/python tools/readers/check.py

# Runs the launchers under a real Slurm, as root. For a part: make slurm SLURM='srun scancel'
slurm: $(ENVIRONMENT)
	$(BIN)/python -m tools.slurm.check $(SLURM)

# Runs megamm check on a tiny model of each type. For a part: make census CENSUS='gemma4 mllama --layouts PP TP+CP'
# First come the tests that need its packages, which the suite skips.
census: $(if $(ENVIRONMENT),$(CENSUS_VENV)/installed)
	$(CENSUS_BIN)/python -m pytest -q tests/hf/test_tekken.py
	$(CENSUS_BIN)/python -m tools.census.check $(CENSUS)

# It is apart from .venv, since transformers takes other paths where it finds these packages.
$(CENSUS_VENV)/installed: pyproject.toml tools/install.sh
	bash tools/install.sh $(CENSUS_VENV) dev,census
	touch $@

# Runs the tests on the oldest torch and transformers. For a part: make oldest OLDEST=tests/models
oldest: $(OLDEST_VENV)/installed
	$(MAKE) --no-print-directory all-tests BIN=$(OLDEST_VENV)/bin PYTEST_ADDOPTS='$(OLDEST)'

$(OLDEST_VENV)/installed: pyproject.toml tools/install.sh tools/oldest.txt
	UV_CONSTRAINT=tools/oldest.txt bash tools/install.sh $(OLDEST_VENV)
	touch $@

# Gathers the wheels that a GPU machine without a network lacks.
gpu-wheels: $(ENVIRONMENT)
	$(BIN)/python -m benchmarks.gpu.wheels
