PYTHON ?= python3
LATEST_PYTHON ?= python3.13
LOWEST_PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/installed
# Compiling is most of the time, and --quick-compile halves it. The slow run also repeats the tests
# of code that is tuned to the compiler, with the optimisation that users get.
pytest = $(1)/pytest -q -n 2 --dist worksteal
tests = $(pytest) -m "not slow" --quick-compile
slow_tests = $(pytest) -m tuned && $(pytest) -m "slow and not tuned" --quick-compile
all_tests = $(tests) && $(slow_tests)

.PHONY: report test test-slow test-latest test-lowest test-install lint docs reproduce benchmark benchmark-gpu

report: $(INSTALLED)
	mkdir -p out
	$(BIN)/nnft report --activation tanh --depth 20 --width 256 --sigma-w 1.5 --sigma-b 0.1 --out out/report.html

test: $(INSTALLED)
	$(call tests,$(BIN))

test-slow: $(INSTALLED)
	$(call slow_tests,$(BIN))

# Python 3.12 or newer, with the newest release of JAX and of everything else.
test-latest:
	$(LATEST_PYTHON) -m venv .venv-latest
	.venv-latest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(call all_tests,.venv-latest/bin)

# Python 3.11, with every dependency at its lower bound.
test-lowest:
	$(LOWEST_PYTHON) -m venv .venv-lowest
	$(LOWEST_PYTHON) tests/lowest.py > .venv-lowest/requirements.txt
	.venv-lowest/bin/python -m pip install --quiet --requirement .venv-lowest/requirements.txt --editable .
	$(call all_tests,.venv-lowest/bin)

# A wheel and the last commit, each in a clean environment outside the checkout.
test-install:
	PYTHON=$(PYTHON) tests/install.sh

docs: $(INSTALLED)
	$(BIN)/mkdocs build --quiet

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reproduce: $(INSTALLED)
	for name in one_hidden_layer trainable_depth generalisation architectures pre_and_post_norm learners; do \
		$(BIN)/python examples/$$name.py out/reproduce || exit; done
	for name in two_widths fields worldsheet sure_stopping; do $(BIN)/python examples/$$name.py || exit; done

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/kernel_speed.py $(if $(PEER),--peer $(PEER))
	for name in run calls scale ceilings finite_width channels_speed torch_ntk fields learner_speed models_speed; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python -m benchmarks.converted_models

# With a CUDA build of JAX, and neural-tangents' sources, in the environment of $(PYTHON).
benchmark-gpu:
	$(PYTHON) -c 'import jax; jax.devices("gpu")'
	$(PYTHON) benchmarks/kernel_speed.py --peer $(PYTHON) relu-large myrtle cnn graph attention
	$(PYTHON) benchmarks/run.py
	$(PYTHON) benchmarks/ceilings.py
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q -n 8 --dist worksteal

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
