PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-services lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/installed
	mkdir -p demo
	cd demo && ../$(BIN)/perdure init digits && ../$(BIN)/perdure run digits.toml
	@cd demo && ../$(BIN)/perdure report digits.toml

test: .venv/installed
	tests/loopback-only $(BIN)/pytest --numprocesses 2 -m "not services"

test-services: .venv/installed
	command -v chromium >/dev/null || (apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium)
	tests/loopback-only $(BIN)/pytest --numprocesses 2 -m services

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
