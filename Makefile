PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The first run is kept short, and shows a declined question. Another task, data set or method gets the usual defaults.
FIRST_RUN := task.unanswerable=true rounds=1 search.max_calls_per_request=3
OWN_RUN := $(filter task=% data.path=% method=%,$(ARGS))

.PHONY: install run ui test lint

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(INSTALLED)
	$(BIN)/python -m pipelines.optimize task=vqa $(if $(OWN_RUN),,$(FIRST_RUN)) $(ARGS)

ui: $(INSTALLED)
	$(BIN)/python -m pipelines.tracking.ui $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
