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
	for name in one_hidden_layer trainable_depth generalisation architectures learners; do \
		$(BIN)/python examples/$$name.py out/reproduce || exit; done
	for name in two_widths fields worldsheet sure_stopping; do $(BIN)/python examples/$$name.py || exit; done

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/kernel_speed.py $(if $(PEER),--peer $(PEER))
	for name in run finite_width fields learner_speed models_speed; do \
		$(BIN)/python benchmarks/$$name.py || exit; done

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
