PYTHON ?= python3
VENV_PYTHON := $(CURDIR)/.venv/bin/python
COMPILED := $(shell find cudamat convnet -name '*.pyx' -o -name '*.px[di]' -o -name '*.[ch]pp' -o -name '*.h')
FORMATTED := $(shell find cudamat/kernels cudamat/cpu convnet tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]pp' -o -name '*.h')

.PHONY: demo test lint kernels dist check-dist

demo: .venv/has-examples
	cd examples/digits && "$(VENV_PYTHON)" prepare.py
	cd examples/digits && "$(VENV_PYTHON)" ../../run_convnet.py net.pbtxt train.pbtxt test.pbtxt
	cd examples/digits && "$(VENV_PYTHON)" ../../extract_features.py net.pbtxt --feature-config features.pbtxt

# Test processes share the cores, so their idle threads must sleep.
test: .venv/has-test
	OMP_WAIT_POLICY=passive .venv/bin/python -m pytest -n auto --maxprocesses 12 $(TESTS)

lint: .venv/has-dev
	.venv/bin/python -m ruff check .
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m mypy
	.venv/bin/lint-imports --no-logo
	@echo clang-format --dry-run -Werror on the CUDA and C++ files
	@.venv/bin/clang-format --dry-run -Werror $(FORMATTED)

kernels: .venv/has-dev
	.venv/bin/python scripts/compile_kernels.py

dist: .venv/has-dev
	.venv/bin/python scripts/build_dist.py

check-dist: dist
	.venv/bin/python scripts/check_dist.py $(CHECKS)

.venv/built: pyproject.toml setup.py $(COMPILED)
	$(PYTHON) scripts/set_up_venv.py
	touch $@

# Each target installs only the extra that it needs. Adding an extra compiles nothing.
.venv/has-%: pyproject.toml | .venv/built
	$(PYTHON) scripts/set_up_venv.py $*
	touch $@
