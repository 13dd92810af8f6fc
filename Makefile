PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU = HF_HUB_OFFLINE=1 PYTHONPATH=.:evaluate:$$PYTHONPATH $(or $(RUN),$(BIN)/python)

.PHONY: demo test test-all lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/python -m pretrain --config stage.yaml
	$(BIN)/python -m pretrain --config classify.yaml --labels builtin:demo-task --init runs/demo --save runs/demo-classifier

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Needs no network. On a machine whose packages are in place: make gpu-check RUN=python3
gpu-check: $(if $(RUN),,$(VENV)/.installed-dev)
	$(GPU) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA device')"
	$(GPU) -m pytest -q -m gpu; status=$$?; \
	$(GPU) benchmarks/train.py --sizes base,long --repeats 3 && $(GPU) benchmarks/predict.py && exit $$status

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.installed
