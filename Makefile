PYTHON ?= python3
BIN := .venv/bin
# Python then compiles only the modules that are used, and once.
INSTALL := install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# LCBENCH is the folder of YAHPO Gym's model of LCBench. Without it, that benchmark is left out.
BENCHMARKS := steps fit entering jobs search state saves large_models growth report dashboard kills decisions \
	chess_games ataxx_speed $(if $(LCBENCH),lcbench)
BIOME_VERSION := 2.6.12
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCHITECTURE ?= x86_64
SERVICES := bindfs chromium iproute2 mariadb-server-core munge slurm-client slurmctld slurmd slurmdbd
S3_SERVERS := seaweedfs=4.18 rclone=1.73.3

.PHONY: bench demo docs gpu-wheels services test test-gpu test-services test-yolo lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

# For Ultralytics. It takes 6 GB.
.venv-yolo/installed: pyproject.toml tests/yolo/requirements.txt
	$(PYTHON) -m venv .venv-yolo
	.venv-yolo/bin/pip $(INSTALL) --requirement tests/yolo/requirements.txt --editable '.[yolo]'
	touch $@

.venv-bench/installed: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements.txt \
		--editable '.[ataxx,chess]' ataxx
	touch $@

demo: .venv/installed
	mkdir -p demo
	cd demo && ../$(BIN)/perdure init digits && ../$(BIN)/perdure run digits.toml
	@cd demo && ../$(BIN)/perdure report digits.toml

# The manual as a site, in site/. It first writes the pages that are generated from the code.
docs: .venv/installed
	$(BIN)/python tests/manual/generated.py
	$(BIN)/zensical build --strict --clean

test: .venv/installed
	tests/loopback-only $(BIN)/pytest --numprocesses 3 --dist worksteal -m "not services and not yolo"

# Debian has no SeaweedFS. It needs micromamba: https://mamba.readthedocs.io
.services/installed: Makefile
	rm -rf .services
	micromamba create --yes --quiet --prefix $(CURDIR)/.services --override-channels --channel conda-forge $(S3_SERVERS)
	touch $@

services: .services/installed
	dpkg -s $(SERVICES) >/dev/null 2>&1 || \
		(apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(SERVICES))

test-services: .venv/installed services
	tests/loopback-only tests/own-host $(BIN)/pytest --numprocesses 3 --dist loadgroup -m services

# It installs nothing from a network, so it uses a Python that is already there. See docs/reference/gpus.md.
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run

# Where there is a network: what test-gpu needs on a machine that has only PyTorch's usual companions.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --dest .wheels --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach tag,2014 _2_28,--platform manylinux$(tag)_$(GPU_ARCHITECTURE)) \
		--constraint constraints.txt --requirement tests/gpu/requirements.txt

test-yolo: .venv-yolo/installed
	tests/loopback-only .venv-yolo/bin/pytest --numprocesses 2 tests/yolo

# It goes on after a target that is missed, and then fails.
bench: .venv-bench/installed services
	@missed=0; for name in $(BENCHMARKS); do \
		echo "== $$name"; if [ $$name = lcbench ]; then set -- "$(LCBENCH)"; else set --; fi; \
		tests/loopback-only tests/own-host .venv-bench/bin/python benchmarks/$$name.py "$$@" || missed=1; \
	done; exit $$missed

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @biomejs/biome@$(BIOME_VERSION) ci --error-on-warnings
