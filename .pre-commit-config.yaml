# The hooks use the pinned tools in .venv/, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: sh scripts/run ruff check --fix
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: sh scripts/run ruff format
        language: system
        types: [python]
        require_serial: true
      - id: mypy
        name: mypy
        entry: sh scripts/run mypy
        language: system
        files: ^(darknet_py|scripts)/.*\.py$
        pass_filenames: false
      - id: link-docs
        name: refresh the docs' links to code
        entry: sh scripts/run python scripts/link_docs.py
        language: system
        pass_filenames: false
