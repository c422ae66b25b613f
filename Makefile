PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: report test lint reproduce benchmark

report: $(INSTALLED)
	mkdir -p out
	$(BIN)/nnft report --activation tanh --depth 20 --width 256 --sigma-w 1.5 --sigma-b 0.1 --out out/report.html

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reproduce: $(INSTALLED)
	$(BIN)/python examples/one_hidden_layer.py out/reproduce

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/run.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
