# Needs Python 3.11 or newer. Each target installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
UV ?= uv

EXTRAS_core :=
EXTRAS_dev := [dev,gym,plot,postgres]
EXTRAS_bench := [bench,gym,postgres]

.PHONY: demo serve test bench lint lock

demo: .venv/installed-core
	.venv/bin/tdserve demo

serve: .venv/installed-core
	.venv/bin/tdserve serve $(ARGS)

test: .venv/installed-dev
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

bench: .venv/installed-bench
	.venv/bin/python -m benchmarks $(ARGS)

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Run after changing pyproject.toml's dependencies. ARGS=--upgrade also moves the versions already locked.
lock:
	$(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

.venv/installed-%: pyproject.toml requirements.lock | .venv/bin/pip
	@echo "Installing the $* packages into .venv"
	.venv/bin/python -m pip install --quiet --constraint requirements.lock --editable ".$(EXTRAS_$*)"
	@touch $@

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
