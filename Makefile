BIN := .venv/bin

.PHONY: install quickstart test lint gpu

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
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Needs no network, but for the Liger that its opponents should have. With BIN=<a folder with python> it uses that environment.
gpu: $(if $(filter .venv/bin,$(BIN)),install)
	$(BIN)/python -c "import torch, sys; sys.exit(0 if torch.cuda.is_available() else 'make gpu needs a GPU.')"
	-$(BIN)/python -c "import liger_kernel" || $(BIN)/uv pip install --python $(BIN)/python liger-kernel \
		|| $(BIN)/python -m pip install liger-kernel
	$(BIN)/python -m pytest --gpu tests/gpu
	$(BIN)/python -m benchmarks.long_packs
	for workload in frozen-tower full lora long-packs; do \
		$(BIN)/python -m benchmarks.vs_hf_trainer --offline --bf16 --quick --workload $$workload || exit; done
