PYTHON ?= python3
BIN := .venv/bin
SERVICES := chromium iproute2 munge slurm-client slurmctld slurmd

.PHONY: demo test test-services test-yolo lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# For Ultralytics. It takes 6 GB.
.venv-yolo/installed: pyproject.toml tests/yolo/requirements.txt
	$(PYTHON) -m venv .venv-yolo
	.venv-yolo/bin/pip install --quiet --requirement tests/yolo/requirements.txt --editable '.[yolo]'
	touch $@

demo: .venv/installed
	mkdir -p demo
	cd demo && ../$(BIN)/perdure init digits && ../$(BIN)/perdure run digits.toml
	@cd demo && ../$(BIN)/perdure report digits.toml

test: .venv/installed
	$(BIN)/python -m compileall -q src
	tests/loopback-only $(BIN)/pytest --numprocesses 2 -m "not services and not yolo"

test-services: .venv/installed
	dpkg -s $(SERVICES) >/dev/null 2>&1 || (apt-get update -qq && apt-get install -y -qq --no-install-recommends $(SERVICES))
	tests/loopback-only tests/own-host $(BIN)/pytest --numprocesses 3 --dist loadgroup -m services

test-yolo: .venv-yolo/installed
	tests/loopback-only .venv-yolo/bin/pytest --numprocesses 2 tests/yolo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
