# Each target makes the environment that it needs.
PYTHON ?= python3
CPU := .venv
XLA := .venv-xla
OLD_TRL := .venv-trl
# These depend on the library versions, so they run on both stacks.
BOTH_STACKS := tests/test_parity.py tests/test_export.py tests/test_tokens.py tests/test_objectives.py tests/test_resume.py

.PHONY: demo test test-xla test-browser lint bench soak docs

demo: $(CPU)/installed
	$(CPU)/bin/neuron-po train demo --overwrite

test: $(CPU)/installed-dev
	$(CPU)/bin/pytest -q -rs -n 2 --dist worksteal --ignore tests/xla --ignore tests/browser

test-xla: $(XLA)/installed
	$(XLA)/bin/pytest -q -rs -n 2 --dist worksteal tests/xla $(BOTH_STACKS)

# Needs chromium on PATH.
test-browser: $(CPU)/installed-dev
	$(CPU)/bin/pytest -q tests/browser

lint: $(CPU)/installed-dev
	$(CPU)/bin/ruff check .
	$(CPU)/bin/ruff format --check .
	$(CPU)/bin/mypy
	$(CPU)/bin/lint-imports --no-cache
	$(CPU)/bin/shellcheck launch/*.sh .ci/run

bench: $(CPU)/installed-dev $(OLD_TRL)/installed
	$(CPU)/bin/python -m benchmarks.speed $(or $(DATA),$(error Give the folder of pair sets: make bench DATA=...)) \
		--old-trl $(OLD_TRL)/bin/python $(OPTIONS)

soak: $(CPU)/installed-dev
	$(CPU)/bin/python -m tests.support.soak 100

docs: $(CPU)/installed
	$(CPU)/bin/python docs/make_job_page.py > docs/job.md

$(CPU)/installed: pyproject.toml constraints/cpu.txt
	$(PYTHON) -m venv $(CPU)
	$(CPU)/bin/pip install -q -c constraints/cpu.txt -e .
	touch $@

$(CPU)/installed-dev: $(CPU)/installed
	$(CPU)/bin/pip install -q -c constraints/cpu.txt -e '.[dev]'
	touch $@

$(XLA)/installed: pyproject.toml constraints/xla.txt
	$(PYTHON) -m venv $(XLA)
	$(XLA)/bin/pip install -q -c constraints/xla.txt -e '.[test-xla]'
	touch $@

$(OLD_TRL)/installed: benchmarks/old-trl.txt
	$(PYTHON) -m venv $(OLD_TRL)
	$(OLD_TRL)/bin/pip install -q -r benchmarks/old-trl.txt
	touch $@
