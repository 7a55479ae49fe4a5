PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PREPARE := $(PYTHON) scripts/prepare_venv.py $(VENV)
RUNNING := .make-run-$(shell echo $$PPID)

.PHONY: run test lint bench torture dev-venv always

run: $(RUNNING)

# The target is a file so that make deletes it when interrupted, which stops the broker.
$(RUNNING): always
	@exec $(PYTHON) scripts/end_with_make.py $@ $(PREPARE) run $(BIN)/qrt serve

# More workers than cores: most tests wait on servers and SDKs rather than compute.
test: dev-venv
	$(BIN)/python -m pytest -q -n 4 --dist loadgroup

lint: dev-venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev-venv
	$(BIN)/python -m benchmarks $(ONLY)

torture: dev-venv
	$(BIN)/python -m tests.faults.simulated --count 10000
	$(BIN)/python -m tests.faults.real --faults 200

dev-venv:
	@$(PREPARE) dev
