"""`tokenkiln repro`: runs `dvc repro`, and turns what DVC and the stages print into a line a stage and a summary."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tokenkiln.artifacts.report import Report
from tokenkiln.commands.screen import Screen
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import EVENT, WATCHED

# With these, DVC's own words are what the user asks for.
_PLAIN = re.compile(r"--(dry|help|interactive|quiet|verbose)|-[a-zA-Z]*[hiqv][a-zA-Z]*")
_STARTS = re.compile(r"Running stage '(.*)':")
_RESTORED = re.compile(r"Stage '(.*)' is cached - skipping run.*")
_SKIPPED = re.compile(r"(?:Stage )?'(.*)' didn't change, skipping")
_ROUTINE = re.compile(
    r"To track the changes with git.*|\tgit add .*|To enable auto staging.*"
    r"|\tdvc config core.autostage true|Data and pipelines are up to date\.|Pulling data for .*"
)
# These may follow a stage's unfinished line.
_CLOSING = re.compile(r"(.*)(?:(?:Updating|Generating) lock file '.*'|Use `dvc push` .*)")
_EXITED = re.compile(r"(?:ERROR: failed to reproduce '.*'|WARNING): failed to run: .*, exited with (-?\d+).*")
_FAILED = re.compile(r"ERROR: failed to reproduce(?: stages:)? ('[^']*'(?:, '[^']*')*)(:.*)?")


def reproduce(root: Path, arguments: list[str]) -> int:
    """Returns DVC's exit status."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command, environment = [sys.executable, "-m", "dvc", "repro", *arguments], os.environ | {"PATH": path}
    if any(map(_PLAIN.fullmatch, arguments)):
        return subprocess.run(command, cwd=root, env=environment, check=False).returncode

    environment |= {WATCHED: "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    pipe = subprocess.PIPE
    with (
        Screen() as screen,
        subprocess.Popen(
            command,
            cwd=root,
            env=environment,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as dvc,
    ):
        # Ctrl-C reaches DVC and the stage too. They need this pipe until they have ended.
        usual = signal.signal(signal.SIGINT, lambda *_: screen.interrupt())
        try:
            early = [line for line in dvc.stdout or () if not _follow(screen, line.rstrip("\n"))]
        finally:
            signal.signal(signal.SIGINT, usual)
        status = dvc.wait()
        if status and not screen.has_begun:
            _blame_settings(root)
        for line in early:
            screen.pass_on(line.rstrip("\n"))
        screen.close(status == 0, _report(root) if "report" in screen.current_stages else None)
    return status if status >= 0 else 128 - status


def _follow(screen: Screen, line: str) -> bool:
    """False for an error of DVC's before any stage, which our own may replace."""
    before, is_event, event = line.partition(EVENT)
    if is_event:
        if before:  # another program's unfinished line
            screen.pass_on(before)
        try:
            kind, *values = json.loads(event)
        except ValueError:  # two processes wrote at once
            screen.pass_on(event)
        else:
            handlers: dict[str, Callable[..., None]] = {
                "say": screen.said,
                "warn": screen.warned,
                "progress": screen.advanced,
            }
            handlers[kind](*values)
    elif found := _STARTS.fullmatch(line):
        screen.start(found[1])
    elif found := _RESTORED.fullmatch(line):
        screen.restore(found[1])
    elif found := _SKIPPED.fullmatch(line):
        screen.skip(found[1])
    elif found := _EXITED.fullmatch(line):
        screen.fail(f"exit status {found[1]}")
    elif (found := _FAILED.fullmatch(line)) and screen.has_begun:
        if found[2]:
            screen.pass_on(line)
        screen.blame(found[1].strip("'").split("', '"))
    elif found := _CLOSING.fullmatch(line):
        if found[1]:
            screen.pass_on(found[1])
    elif not _ROUTINE.fullmatch(line):
        if not screen.has_begun:
            return not line
        screen.pass_on(line)
    return True


def _blame_settings(root: Path) -> None:
    """DVC reads params.yaml before `configure` can, and words a mistake there by its own insides."""
    from tokenkiln.stages.configure.run import resolve

    resolve(root)


def _report(root: Path) -> Report | None:
    try:
        return Report(root / "data/report")
    except KilnError:  # not pulled yet, or a script of the user's wrote it
        return None
