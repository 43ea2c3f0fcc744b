"""Keeps a private task's rows out of git, and out of what other entries share."""

import subprocess
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import DownloadPlan, Plan, RowsPlan, TaskPlan
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say, warn


def refuse_shared_private_rows(plans: Iterable[Plan]) -> None:
    """A source or another task that reads a private task's file would send its rows to the remote."""
    private: list[RowsPlan] = []
    shared: list[RowsPlan] = []
    for plan in plans:
        if isinstance(plan, DownloadPlan):
            shared.append(plan.rows)
        elif isinstance(plan, TaskPlan) and plan.rows:
            (private if plan.private else shared).append(plan.rows)
            if plan.shots and not plan.private:
                shared.append(plan.shots)
    for secret, other in product(private, shared):
        if names := [name for name, sha256 in other.origin.files.items() if sha256 in secret.origin.files.values()]:
            what = names[0]
        elif secret.origin.repo and _hub_rows(secret) == _hub_rows(other):
            what = secret.origin.repo
        else:
            continue
        raise KilnError(
            f"{other.origin.key}: it reads {what}, which holds the private {secret.origin.key}, so those rows would be "
            "trained on or shared. Move the file, or name only the other files."
        )


def _hub_rows(rows: RowsPlan) -> tuple[str | None, ...]:
    return rows.origin.repo, rows.reading.name, rows.reading.split or "train"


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
