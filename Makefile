PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Modules are compiled on first use (see install). With this set, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick ready compiled golden lint peers oldest install

run: install
	"$(BIN)/tokenkiln" repro

# Three workers for two cores, since many tests wait for a server or a child process.
test: ready
	"$(BIN)/python" -m pytest -n 3 --dist worksteal

# The linters, and the tests that are not marked as slow.
quick: ready
	"$(BIN)/python" -m pytest -n 2 --dist worksteal -m "not slow"

# While the linters take one core, the other compiles what the tests import. Otherwise every worker would.
ready: install
	$(MAKE) --no-print-directory -j2 lint compiled

# An error is left for the real run to report.
compiled: install
	"$(BIN)/python" -m pytest --collect-only >/dev/null || true

# Stores the golden output of the stages whose version you have raised.
golden: install
	TOKENKILN_UPDATE_GOLDEN=1 "$(BIN)/python" -m pytest tests/pipeline/test_versions.py -k golden

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/mypy"

# The tools that the benchmarks and `pytest -m peers` compare with. Of the trainers, only a reader or a loss is used,
# hence --no-deps.
peers: install
	"$(BIN)/pip" install --quiet -c constraints.txt -e ".[peers]"
	"$(BIN)/pip" install --quiet --no-deps -c constraints.txt axolotl megatron-core \
		ai2-olmo-core bettermap cached-path dataclass-extensions importlib-resources

# The tests on the lowest version that pyproject.toml allows of each dependency. The test tools are as new as those allow.
# The oldest datasets needs an old s3fs, and pip gives up before it finds the boto3 that goes with it.
oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -nE '/^dependencies/,/^test/ s/.*"([a-z0-9.-]+)>=([0-9.]+)[,"].*/\1==\2/p' pyproject.toml > .venv-oldest/lowest.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/lowest.txt aiobotocore==2.26.0 boto3==1.41.5 -e ".[test,lm-eval,math,ray,s3]"
	.venv-oldest/bin/python -m pytest -n 3 --dist worksteal

install: .venv/installed

# --no-compile, since most of the installed modules are never imported. Python 3.11's own pip takes twice as long.
.venv/installed: pyproject.toml constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet pip==26.3.1
	"$(BIN)/pip" install --quiet --no-compile -c constraints.txt torch==2.13.0 -e ".[test,lm-eval,math,ray,s3]"
	touch $@
