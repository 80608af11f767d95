BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/installed

.venv/installed: pyproject.toml tools/install.sh
	bash tools/install.sh
	touch $@

quickstart: install
	$(BIN)/python examples/quickstart/run.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
