"""The scripts in a workspace's stages/ folder: whether the user has edited one, and whether they are outdated."""

import sys
from pathlib import Path

SHIPPED_FILES = ".tokenkiln.json"  # has the hash of each file as `tokenkiln init` wrote it
UPGRADE_NEEDED = (
    "this workspace was made by an earlier tokenkiln. Run `tokenkiln init . --upgrade` in it, which keeps params.yaml "
    "and all results."
)
UPGRADE_ADVISED = (
    "this workspace has an earlier tokenkiln's stages, which are slower, and let DVC delete your files beside their "
    "outputs. Run `tokenkiln init . --upgrade` in it, which keeps params.yaml and all results."
)
_IN_EVERY_SUPPORTED_WORKSPACE = "stages/generate.py"


def was_made_without(root: Path, script: str) -> bool:
    """Say whether the release that wrote the workspace did not have this script yet."""
    record = root / SHIPPED_FILES
    return record.exists() and script not in record.read_text(encoding="utf-8")


def shipped_folder() -> Path:
    """Return the folder with the dvc.yaml, conf/ and stages/ that a workspace is made from."""
    package = Path(__file__).parent.parent
    return package / "_scaffold" if (package / "_scaffold").is_dir() else package.parent  # a wheel, or a checkout


def is_outdated(root: Path) -> bool:
    """Say whether `tokenkiln init` wrote the workspace's scripts so long ago that they cannot run any more."""
    return was_made_without(root, _IN_EVERY_SUPPORTED_WORKSPACE)


def require_upgrade_if_outdated() -> None:
    """End the process with the step to take, if it runs one of an outdated workspace's own scripts."""
    module = sys.orig_argv[2] if sys.orig_argv[1:2] == ["-m"] else ""
    if module.startswith("stages.") and is_outdated(Path()):
        shipped = Path(SHIPPED_FILES).read_text(encoding="utf-8")
        if f"{module.replace('.', '/')}.py" in shipped:
            sys.exit(f"error: {UPGRADE_NEEDED}")


def has_edits(script: Path) -> bool:
    """Say whether the script does more than call `run_stage`. Its docstring and its layout do not count."""
    shipped = f'from tokenkiln import run_stage if __name__ == "__main__": run_stage("{script.stem}")'
    return script.exists() and (_code_of(script) != shipped or bool(_code_of(script.with_name("__init__.py"))))


def _code_of(file: Path) -> str:
    """Return a file's words, less its docstring."""
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    return " ".join((text.split('"""', 2)[-1] if text.startswith('"""') else text).split())
