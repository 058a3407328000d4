# Runs the checks of `make lint` on each commit, with the tools that pyproject.toml pins and `make lint` puts in .venv.
# To enable it: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/python -m ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/python -m ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cu|cuh|cpp|hpp|h)$
      - id: mypy
        name: mypy
        entry: .venv/bin/python -m mypy
        language: system
        files: \.pyi?$|^pyproject\.toml$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --no-logo
        language: system
        files: ^(convnet|cudamat)/.*\.py$|^pyproject\.toml$
        pass_filenames: false
