"""Keeps a private task's files out of git."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import Plan, TaskPlan
from tokenkiln.util.terminal import say, warn


def keep_private_files_from_git(plans: Iterable[Plan], site: Site) -> None:
    for plan in plans:
        if not (isinstance(plan, TaskPlan) and plan.private):
            continue
        origins = [rows.origin for rows in (plan.rows, plan.shots) if rows]
        for origin in origins:
            for name in origin.files:
                _exclude(site.root.resolve(), Path(site.locations[origin.key], name).resolve(), origin.key)


def _exclude(root: Path, file: Path, key: str) -> None:
    def git(*args: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *args], cwd=root, capture_output=True, text=True, check=False)

    if git("check-ignore", "-q", str(file)).returncode != 1:  # ignored already, or outside the repository
        return
    if git("ls-files", "--error-unmatch", str(file)).returncode == 0:
        warn(f"{key} is private, but git tracks {file}. Run `git rm --cached` on it.")
        return
    top, exclude = git("rev-parse", "--show-toplevel", "--git-path", "info/exclude").stdout.splitlines()
    pattern = "".join(f"\\{c}" if c in "*?[]\\ " else c for c in file.relative_to(top).as_posix())
    (root / exclude).parent.mkdir(exist_ok=True)
    with (root / exclude).open("a", encoding="utf-8") as patterns:
        patterns.write(f"\n/{pattern}\n")
    say(f"{key} is private, so {file.name} is now listed in {exclude}")
