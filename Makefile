# Each target sets up what it needs in $(VENV). ARGS goes to the target's command.
VENV ?= .venv
PROMPT ?= Why is the sky blue?
export PROMPT
# $(VENV) is installed without bytecode, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
SETUP = @scripts/setup.sh $(VENV) $(@:quick=test)
# Work stealing keeps neighbouring tests, which share compiled programs, in one worker.
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test quick lint docs bench notebooks
.NOTPARALLEL:

demo:
	$(SETUP)
	$(BIN)/python -m jaxdecode.demo "$$PROMPT" $(ARGS)

test:
	$(SETUP)
	$(PYTEST) $(ARGS)

quick:
	$(SETUP)
	$(PYTEST) -m 'not slow' $(ARGS)

lint:
	$(SETUP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	find ffi_src -type f -exec $(BIN)/clang-format --dry-run --Werror {} +

# ARGS='serve' shows the pages as you edit them.
docs:
	$(SETUP)
	$(BIN)/python -m mkdocs $(or $(ARGS),build)

bench:
	$(SETUP)
	$(BIN)/python -m benchmarks $(ARGS)

# ARGS=--inplace stores the new outputs.
notebooks:
	$(SETUP)
	$(BIN)/jupyter-execute $(ARGS) notebooks/*.ipynb
