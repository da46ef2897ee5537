PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1
# An installed package has its bytecode. Without it, every command that is tested or timed parses the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup kernels test lint bench docs models

demo: .venv/.runtime
	$(BIN)/dronewatch demo

setup: .venv/.everything

kernels: setup
	$(BIN)/python tools/compile_kernels.py

# Each worker has one core, so further BLAS or OpenMP threads would only spin.
test: export OPENBLAS_NUM_THREADS := 1
test: export OMP_NUM_THREADS := 1
test: kernels
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python tools/bench

docs: setup
	$(BIN)/python tools/write_reference.py
	$(BIN)/python tools/write_range.py
	$(BIN)/python tools/write_schema.py

soak: setup
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python tools/soak.py $(ARGS)

models: setup
	$(BIN)/python tools/build_family_model.py --evaluate
	$(BIN)/python tools/build_audio_model.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dronewatch needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@# SoapySDR's bindings come from apt alone. These links work from the moment that they are installed.
	@$(BIN)/python -c 'import os, sysconfig as s; [os.symlink(f"/usr/lib/python3/dist-packages/{name}", \
	  os.path.join(s.get_path("purelib"), name)) for name in ("SoapySDR.py", "_SoapySDR" + s.get_config_var("EXT_SUFFIX"))]'

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bluetooth,media,train,dev]'
	touch $@ .venv/.runtime
