PYTHON ?= python3
VENV_PYTHON := $(CURDIR)/.venv/bin/python
COMPILED := $(shell find cudamat convnet -name '*.pyx' -o -name '*.px[di]' -o -name '*.[ch]pp' -o -name '*.h')
FORMATTED := $(shell find cudamat/kernels cudamat/cpu convnet tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]pp' -o -name '*.h')
INSTALL_LOWEST := .venv/bin/uv pip install --quiet --resolution lowest-direct --only-binary :all:

.PHONY: demo test lint kernels cuda12 test-lowest dist check-dist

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

# The oldest bindings and NVRTC that the cuda12 extra allows hide those of .venv. They need no GPU.
cuda12: .venv/has-dev
	.venv/bin/python -c "from cudamat.runtime.extras import requirements_of; print(*requirements_of('cuda12'), sep='\n')" \
		| grep -v cublas | $(INSTALL_LOWEST) --python .venv --target .venv/cuda12 --no-deps -r -
	PYTHONPATH=$(CURDIR)/.venv/cuda12 .venv/bin/python -m pytest tests/runtime/test_driver_calls.py tests/runtime/test_libraries.py
	PYTHONPATH=$(CURDIR)/.venv/cuda12 .venv/bin/python scripts/compile_kernels.py sm_75 sm_90a

# Runs the tests with the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv/has-dev
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv/lowest
	$(INSTALL_LOWEST) --python .venv/lowest -r pyproject.toml --extra test
	.venv/bin/uv pip install --quiet --python .venv/lowest --no-deps -e .
	OMP_WAIT_POLICY=passive .venv/lowest/bin/python -m pytest -n auto --maxprocesses 12 $(TESTS)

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
