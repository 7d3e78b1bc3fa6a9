# Each target makes the environment that it needs.
PYTHON ?= python3
CPU := .venv
XLA := .venv-xla
OLD_TRL := .venv-trl
DATA ?= runs/bench-data
# Few of the installed files are ever imported, so Python compiles each when it first is, and keeps the result.
INSTALL := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Tests that depend on the library versions are marked, and run on both stacks.
BOTH_STACKS := $(shell grep -rl --include='test_*.py' mark.both_stacks tests)

.PHONY: demo test test-xla test-browser lint bench soak docs

demo: $(CPU)/installed
	$(CPU)/bin/neuron-po train demo --overwrite

test: $(CPU)/installed-dev
	$(CPU)/bin/pytest -q -rs -n 2 --dist worksteal --ignore tests/xla --ignore tests/browser

test-xla: $(XLA)/installed
	$(XLA)/bin/pytest -q -rs -n 2 --dist worksteal -m 'xla or both_stacks' tests/xla $(BOTH_STACKS)

# Needs chromium on PATH.
test-browser: $(CPU)/installed-dev
	$(CPU)/bin/pytest -q tests/browser

lint: $(CPU)/installed-dev
	$(CPU)/bin/ruff check .
	$(CPU)/bin/ruff format --check .
	$(CPU)/bin/mypy
	$(CPU)/bin/lint-imports --no-cache
	$(CPU)/bin/shellcheck launch/*.sh .ci/run

bench: $(CPU)/installed-dev $(OLD_TRL)/installed $(DATA)/long_sharegpt_pairs_en.json
	$(CPU)/bin/python -m benchmarks.speed $(DATA) --trl $(OLD_TRL)/bin/python $(OPTIONS)
	$(CPU)/bin/python -m benchmarks.sampling $(DATA)

$(DATA)/long_sharegpt_pairs_en.json: | $(CPU)/installed
	$(CPU)/bin/python -m benchmarks.sets $(DATA)

soak: $(CPU)/installed-dev
	$(CPU)/bin/python -m tests.support.soak 100

# Too slow for CI: `make sweep-NAME` runs tests/sweeps/NAME.py, and `make xla-sweep-NAME` does so on the XLA stack.
sweep-%: $(CPU)/installed-dev
	$(CPU)/bin/python -m tests.sweeps.$* $(OPTIONS)

xla-sweep-%: $(XLA)/installed
	$(XLA)/bin/python -m tests.sweeps.$* $(OPTIONS)

docs: $(CPU)/installed
	$(CPU)/bin/python docs/make_job_page.py > docs/job.md

$(CPU)/installed: pyproject.toml constraints/cpu.txt
	$(PYTHON) -m venv $(CPU)
	$(CPU)/bin/$(INSTALL) -c constraints/cpu.txt -e .
	touch $@

$(CPU)/installed-dev: $(CPU)/installed
	$(CPU)/bin/$(INSTALL) -c constraints/cpu.txt -e '.[dev]'
	touch $@

# Most of that environment's size. It builds nothing in this folder, so it can be installed beside the other one.
$(XLA)/installed-torch: constraints/xla.txt
	$(PYTHON) -m venv $(XLA)
	$(XLA)/bin/$(INSTALL) -c constraints/xla.txt torch torch-xla
	touch $@

$(XLA)/installed: pyproject.toml $(XLA)/installed-torch
	$(XLA)/bin/$(INSTALL) -c constraints/xla.txt -e '.[test-xla]'
	touch $@

$(OLD_TRL)/installed: benchmarks/old-trl.txt
	$(PYTHON) -m venv $(OLD_TRL)
	$(OLD_TRL)/bin/$(INSTALL) -r benchmarks/old-trl.txt
	touch $@
