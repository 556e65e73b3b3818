# Every target sets up what it needs. Choose the interpreter with: make PYTHON=python3.14 test
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# PyPI's tensordict and the libraries built on it stay outside the environment.
PEER := $(CURDIR)/.cache/peer
CLIENTS := $(CURDIR)/.cache/clients
SCIENCE := $(CURDIR)/.cache/science

.PHONY: demo test lint coverage docs bench bench-wide bench-rl bench-clients compat

demo: $(READY)
	$(BIN)/python docs/examples/cartpole.py
	$(BIN)/python docs/examples/show_checks.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pyright --pythonpath $(BIN)/python

coverage: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile tests --cov --cov-report=term-missing:skip-covered --cov-fail-under=95

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY) $(PEER)
	$(BIN)/python benchmarks/run.py --peer $(PEER)
	$(BIN)/python -m benchmarks.shards

# Rewrites its figures in the docs, unless given options: make bench-wide OPTIONS="--revision main"
bench-wide: $(READY) $(PEER)
	$(BIN)/python -m benchmarks.wide --peer $(PEER) $(or $(OPTIONS),--page docs/performance.md)

bench-rl: $(READY) $(PEER) $(CLIENTS)
	$(BIN)/python benchmarks/reinforcement.py --peer $(PEER) --clients $(CLIENTS)

bench-clients: $(READY) $(PEER) $(CLIENTS) $(SCIENCE)
	$(BIN)/python benchmarks/clients.py --peer $(PEER) --clients $(CLIENTS):$(SCIENCE)

compat: $(READY) $(PEER) $(CLIENTS) $(SCIENCE)
	$(BIN)/python -m tests.calls.compare $(PEER)
	tests/clients/compare.sh $(BIN)/python $(PEER) $(CLIENTS):$(SCIENCE)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps --no-build-isolation -e .
	$(BIN)/python -m compileall -q tensordict
	touch $@

$(PEER): | $(READY)
	$(BIN)/python -m pip install -q --no-deps --target $@ tensordict==0.15.7 cloudpickle 'pyvers<0.3'

$(CLIENTS): | $(READY)
	$(BIN)/python -m pip install -q --target $@.partial ray==2.61.0 hydra-core==1.3.8 transformers==5.27.1
	$(BIN)/python -m pip install -q --no-deps --target $@.partial torchrl==0.15.0 hoptorch pyvers \
		verl==0.9.1 rsl-rl-lib==6.1.0 GitPython gitdb smmap tensorboard absl-py
	tests/clients/rebuild_torchrl.sh $(BIN)/python $@.partial
	mv $@.partial $@

# Without their dependencies, which would bring another torch and PyPI's tensordict.
$(SCIENCE): | $(READY)
	$(BIN)/python -m pip install -q --no-deps --target $@ nvidia-physicsnemo==2.2.2 tdhook==0.3.0 \
		warp-lang==1.20.1 nvtx termcolor treelib importlib-metadata zipp psutil six
