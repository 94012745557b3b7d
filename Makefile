PYTHON ?= python3
JOB ?= nccl/uneven_batches
BIN := .venv/bin
BUILD_EXTENSION := cd labextension && npm run --silent lint && PATH="$(CURDIR)/$(BIN):$$PATH" npm run --silent build

.PHONY: install emulator demo demo-nccl lab extension check-extension check test frameworks zoo recordings test-launchers fuzz lint bench

install: .venv/installed

# torch first, so that nothing else chooses its version. Dependency groups need pip 25.1.
.venv/installed: pyproject.toml labextension/prebuilt/sources.sha256
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1" torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[lab]" --group dev
	@# jsonschema loads it if it is there, which costs each Jupyter process 3 s. Nothing here needs it.
	$(BIN)/pip uninstall --quiet --yes rfc3987-syntax
	touch $@

demo: install
	$(BIN)/ipython --quick --colors=nocolor notebooks/demo.ipy

# torch's CUDA build on emulated GPUs: 5.5 GB. It needs g++.
emulator: .venv-nccl/installed

.venv-nccl/installed: emulator/setup
	emulator/setup .venv-nccl .
	emulator/emulate .venv-nccl true
	touch $@

demo-nccl: install emulator
	$(BIN)/python -m tests.demo_nccl $(JOB)

lab: install
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab notebooks

# Only these two need node. The first renews the committed assets, and the second fails if they are stale.
extension: install labextension/node_modules
	$(BUILD_EXTENSION)
	rm -r labextension/prebuilt && cp -r labextension/build labextension/prebuilt
	$(PYTHON) labextension/stamp.py > labextension/prebuilt/sources.sha256
	$(MAKE) install

check-extension: install labextension/node_modules
	$(BUILD_EXTENSION)
	@$(PYTHON) labextension/stamp.py | cmp -s - labextension/prebuilt/sources.sha256 \
		|| { echo "labextension/prebuilt is stale: run 'make extension', and commit the result."; exit 1; }

labextension/node_modules: labextension/package-lock.json
	cd labextension && npm ci --no-audit --no-fund --ignore-scripts
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Bytecode is kept whatever the environment says, since the tests start Python many times.
check test zoo recordings: export PYTHONDONTWRITEBYTECODE :=

check: lint
	DRAWS=0.1 PYTHONPATH="$(CURDIR)/tests/no_torch" $(BIN)/pytest -q -n 3 --dist worksteal -m "not live"

test: lint
	$(BIN)/pytest -n 3 --dist worksteal

# The jobs of tests/frameworks and tests/public need these. Their recordings do not.
frameworks: install
	$(BIN)/pip install --quiet --group frameworks

zoo: frameworks emulator
	$(BIN)/python -m tests.live_zoo

recordings: frameworks emulator
	$(BIN)/python -m tests.recordings

# Needs root, and Debian's slurm-wlm, munge and openmpi-bin.
test-launchers: install
	$(BIN)/pip install --quiet --group launchers
	$(BIN)/pytest -o addopts=-ra tests/launchers

fuzz: install
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz 60

bench: install
	missed=; for name in $(filter-out __init__ timing,$(basename $(notdir $(wildcard benchmarks/*.py)))); do \
		$(BIN)/python -m benchmarks.$$name || missed="$$missed $$name"; done; \
		[ -z "$$missed" ] || { echo "Failed:$$missed"; exit 1; }
