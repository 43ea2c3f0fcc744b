"""Tells whether a user has added code to a script in a workspace's stages/ folder."""

from pathlib import Path


def has_edits(script: Path) -> bool:
    """Say whether the script does more than call `run_stage`. Its docstring and its layout do not count."""
    shipped = f'from tokenkiln import run_stage if __name__ == "__main__": run_stage("{script.stem}")'
    return script.exists() and (_code_of(script) != shipped or bool(_code_of(script.with_name("__init__.py"))))


def _code_of(file: Path) -> str:
    """Return a file's words, less its docstring."""
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    return " ".join((text.split('"""', 2)[-1] if text.startswith('"""') else text).split())
