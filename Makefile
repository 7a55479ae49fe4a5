PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PREPARE := $(PYTHON) scripts/prepare_venv.py $(VENV)
RUNNING := .make-run-$(shell echo $$PPID)

# Tests start hundreds of processes, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-sdks lint bench torture dev-venv always

run: $(RUNNING)

# The target is a file so that make deletes it when interrupted, which stops the broker.
$(RUNNING): always
	@exec $(PYTHON) scripts/end_with_make.py $@ $(PREPARE) run $(BIN)/qrt serve

# More workers than cores: most tests wait on servers and SDKs rather than compute.
test: dev-venv
	$(BIN)/python -m pytest -q -n 4 --dist loadgroup

# The contract's targets include the native, SQS and Service Bus front ends. The words after -k leave
# out what needs PostgreSQL, moto, Chromium or Node, and the slowest of the remaining targets.
test-quick: dev-venv
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup \
		tests/broker/core tests/broker/engine tests/contract tests/broker/frontends/console \
		-k 'not (postgresql or moto or browser or snippets or sqs_front_end_state)'

# The Java and Go SDKs. This alone needs Java 17, Maven and Go 1.25.
test-sdks: dev-venv
	tests/sdks/build.sh
	$(BIN)/python -m pytest -q -n 2 tests/sdks/scenario.py

lint: dev-venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev-venv
	$(BIN)/python -m benchmarks $(ONLY)

torture: dev-venv
	$(BIN)/python -m tests.faults.simulated --count 10000
	$(BIN)/python -m tests.faults.simulated --count 90000 --short
	$(BIN)/python -m tests.faults.real --faults 200
	$(BIN)/python -m tests.faults.hosts --faults 30

dev-venv:
	@$(PREPARE) dev
