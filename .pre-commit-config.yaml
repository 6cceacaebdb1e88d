# The hooks call make, so a commit is checked by the same tools as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint-plain
        entry: make lint-plain
        language: system
        types_or: [python, toml]
        pass_filenames: false
        stages: [pre-commit]
      - id: check
        name: make check
        entry: make check
        language: system
        always_run: true
        pass_filenames: false
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
