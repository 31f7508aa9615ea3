PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# pip compiles nothing, so without cached bytecode each of the tests' subprocesses would compile all its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check

demo: .venv/.demo
	$(BIN)/agcn demo $(if $(PORT),--port $(PORT))

test: check
	@# Compile the kernels once here, so that each pytest worker does not compile them.
	$(BIN)/python -c "from agcn_core.warmup import compile_kernels; compile_kernels()"
	@# Many tests wait for a server or a timeout, so three workers are faster than two even on two cores.
	@# By default xdist starts with the files that have the most tests, which leaves the slow training tests for last.
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

check: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[cpu,train]"
	touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[cpu,train,kafka,spark,test]"
	touch $@
