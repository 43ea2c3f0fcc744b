"""`tokenkiln repro`: run `dvc repro`, and turn what DVC and the stages print into a line a stage and a summary."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import EVENT, WATCHED, counted, duration, printable
from tokenkiln.report.stage import Report

# With these, DVC's own words are what the user asks for.
_PLAIN = re.compile(r"--(dry|help|interactive|quiet|verbose)|-[a-zA-Z]*[hiqv][a-zA-Z]*")
# With these, DVC would hold the stages against the plans of an earlier run.
_SKIPS_CONFIGURE = re.compile(r"--(si|dow)[a-z-]*|-[a-zA-Z]*s[a-zA-Z]*")
_STARTS = re.compile(r"Running stage '(.*)':")
_RESTORED = re.compile(r"Stage '(.*)' is cached - skipping run.*")
_SKIPPED = re.compile(r"(?:Stage )?'(.*)' didn't change, skipping")
_ROUTINE = re.compile(
    r"To track the changes with git.*|\tgit add .*|To enable auto staging.*"
    r"|\tdvc config core.autostage true|Data and pipelines are up to date\.|Pulling data for .*"
    r"|WARNING: 'data/(?:formatted|tasks|packed|assigned)/.*' is empty\."
)
# These may follow a stage's unfinished line.
_CLOSING = re.compile(r"(.*)(?:(?:Updating|Generating) lock file '.*'|Use `dvc push` .*)")
_EXITED = re.compile(r"(?:ERROR: failed to reproduce '.*'|WARNING): failed to run: .*, exited with (-?\d+).*")
_FAILED = re.compile(r"ERROR: failed to reproduce(?: stages:)? ('[^']*'(?:, '[^']*')*)(:.*)?")

_LONG_S = 30  # from then on a stage's messages cannot wait for its end, and a log gets a line of progress this often
_NAME_WIDTH = 28
_ABOUT_SOURCES, _ALIKE_SHOWN = ("dropped from", "kept in", "unread in", "left out"), 3
_USUAL = ("forest route", "still loaded")  # these would double the length of a line. The manifest has the route


@dataclass
class _Running:
    name: str
    start: float = field(default_factory=time.monotonic)
    logged: float = field(default_factory=time.monotonic)
    messages: list[str] = field(default_factory=list)  # not shown yet, like the next
    warnings: list[str] = field(default_factory=list)
    has_printed: bool = False
    empty_lines: int = 0  # held back, since DVC ends each stage with one


def _shortened(warnings: list[str]) -> Iterator[str]:
    """Yield the warnings, but only the first few of those that many sources give alike."""
    kinds: dict[str, list[str]] = {}
    for text in dict.fromkeys(warnings):
        kinds.setdefault(" ".join(text.split()[:2]), []).append(text)
    for opening, texts in kinds.items():
        if opening in _ABOUT_SOURCES and len(texts) > _ALIKE_SHOWN + 1:
            yield from texts[:_ALIKE_SHOWN]
            yield f"and the like for {len(texts) - _ALIKE_SHOWN:,} more sources, which the report lists."
        else:
            yield from texts


class Screen:
    """The display of a run: a live line for the running stage, a lasting one for each that ran, and a summary."""

    def __init__(self) -> None:
        self._console, self._start = Console(highlight=False, soft_wrap=True), time.monotonic()
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(Column(no_wrap=True)),
            BarColumn(None, table_column=Column(max_width=20)),
            TextColumn("{task.fields[count]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._running: _Running | None = None
        self._ran: list[str] = []
        self._restored: list[str] = []
        self._skipped: list[str] = []
        self._failed: list[str] = []
        self._warnings: list[str] = []
        self._interrupted = False

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    @property
    def has_begun(self) -> bool:
        """Say whether DVC has reached any stage."""
        return bool(self._running or self._failed or self.current_stages)

    @property
    def current_stages(self) -> list[str]:
        """Return the stages that are up to date now, or will be if the running one succeeds."""
        return [*self._ran, *self._restored, *self._skipped, *([self._running.name] if self._running else [])]

    def _print(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def _line(self, outcome: str, style: str, name: str, took: str, text: str) -> None:
        line = Text.assemble(
            (f"{outcome:<8} ", style), (f"{printable(name):<{_NAME_WIDTH}}", "bold"), f" {took:>7}  {text}"
        )
        line.rstrip()
        self._console.print(line)

    def start(self, name: str) -> None:
        """Show a stage as running. The one before it has then succeeded."""
        self._finish()
        self._running = _Running(name)
        self._task = self._bar.add_task(printable(name), total=None, count="")

    def restore(self, name: str) -> None:
        """Show that DVC has restored a stage from its run cache."""
        self._finish()
        self._restored.append(name)
        self._line("restored", "cyan", name, "", "from DVC's cache")

    def skip(self, name: str) -> None:
        """Count a stage as up to date."""
        self._finish()
        self._skipped.append(name)

    def fail(self, cause: str) -> None:
        """Show that the running stage has failed."""
        self._finish(cause)

    def interrupt(self) -> None:
        """Record a Ctrl-C, so that the stage is shown as stopped and not as failed."""
        self._interrupted = True

    def blame(self, names: list[str]) -> None:
        """Record the stages that DVC lists as failed. With --keep-going, the last to run need not be one."""
        self._finish("it did not finish" if self._running and self._running.name in names else "")
        self._ran = [name for name in self._ran if name not in names]
        self._failed = list(dict.fromkeys([*self._failed, *names]))

    def said(self, text: str) -> None:
        """Keep a stage's message for its closing line."""
        if not self._running:
            self._print(text)
            return
        # A stage's messages start with its name, which its line has already.
        stage, _, run = self._running.name.partition("@")
        self._running.messages.append(text.removeprefix(f"{stage.removesuffix('_student')} {run}".rstrip() + ": "))

    def warned(self, text: str) -> None:
        """Keep a stage's warning for the summary."""
        self._warnings.append(text)
        if self._running:
            self._running.warnings.append(text)

    def advanced(self, done: int, total: int | None, unit: str) -> None:
        """Update the running stage's progress and, once it has run for long, print its waiting messages."""
        if not (running := self._running):
            return
        count, now = f"{done:,}{f' of {total:,}' if total else ''} {unit}", time.monotonic()
        self._bar.update(self._task, completed=done, total=total, count=count)
        if now - running.start < _LONG_S:
            return
        for text in running.messages:
            self._print(f"  {running.name}: {text}", "dim")
        for text in running.warnings:
            self._print(f"  warning: {text}", "yellow")
        running.messages, running.warnings = [], []
        if not self._console.is_terminal and now - running.logged >= _LONG_S:
            running.logged = now
            self._print(f"  {running.name}: {count}")

    def pass_on(self, line: str) -> None:
        """Print a line that is not ours: an error, or the output of a library or of a user's own stage."""
        running = self._running
        if not line:
            if running and running.has_printed:
                running.empty_lines += 1
            return
        if running:
            if line.startswith("> ") and not running.has_printed:  # DVC repeats the command
                return
            for _ in range(running.empty_lines):
                self._print("")
            running.has_printed, running.empty_lines = True, 0
        self._print(Text.from_ansi(line).plain, "red" if line.lower().startswith("error") else "")

    def _finish(self, failure: str = "") -> None:
        if not (running := self._running):
            return
        self._running, took = None, duration(time.monotonic() - running.start)
        self._bar.remove_task(self._task)
        if failure:
            self._failed.append(running.name)
            if self._interrupted:
                self._line("stopped", "yellow", running.name, took, "")
            else:
                self._line("failed", "red", running.name, took, failure)
            return
        self._ran.append(running.name)
        # Its closing line names its output. The report's other lines are the scores, which the summary has.
        closing = [text.rpartition("→")[0].strip() for text in running.messages if "→" in text][-1:]
        others = [text for text in running.messages if "→" not in text and running.name != "report"]
        others = [text for text in others if not any(words in text for words in _USUAL)]
        self._line("done", "green", running.name, took, "; ".join(filter(None, [*closing, *others])))

    def close(self, succeeded: bool, report: Report | None) -> None:
        """Print the summary: what ran, the scores, the warnings, and where the report is."""
        self._finish("" if succeeded else "it did not finish")
        parts = [f"{counted(len(self._ran), 'stage')} ran in {duration(time.monotonic() - self._start)}"]
        if self._restored:
            parts.append(f"{len(self._restored):,} restored")
        if self._skipped:
            parts.append(f"{len(self._skipped):,} up to date")
        if self._failed:
            parts.append(f"{', '.join(self._failed)} {'was interrupted' if self._interrupted else 'failed'}")
        self._print(f"\n{'Finished' if succeeded else 'Stopped'}: {', '.join(parts)}.", "bold")
        if self._interrupted:
            self._print("Finished work is kept, and the next run goes on from there.")
        report = report if succeeded and not self._failed else None
        if report and report.manifest.scores:
            self._print("\nScores", "bold")
            for line in report.manifest.scores:
                self._print(f"  {line}")
        if self._warnings:
            self._print("\nWarnings", "bold yellow")
            for text in _shortened(self._warnings):
                self._print(f"  {text}")
        if report:
            count = report.manifest.attention
            note = f", which opens with {counted(count, 'point')} to look at" if count else ""
            self._print(f"\nReport: {os.path.relpath(report.path / 'index.html')}{note}")


def reproduce(root: Path, arguments: list[str]) -> int:
    """Run `dvc repro` with these arguments, draw its progress, and return its exit status."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command, environment = [sys.executable, "-m", "dvc", "repro", *arguments], os.environ | {"PATH": path}
    is_part = any(map(_SKIPS_CONFIGURE.fullmatch, arguments)) and not {"--dry", "--help", "-h"} & set(arguments)
    if is_part:
        planning = [*command[:4], "--quiet", "configure"]
        done = subprocess.run(planning, cwd=root, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            _blame_settings(root)
            sys.stderr.write(done.stderr.decode(errors="replace"))
            return done.returncode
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
        if is_part and not status:
            _warn_of_earlier_stages(root, screen)
        screen.close(status == 0, _report(root) if "report" in screen.current_stages else None)
    return status if status >= 0 else 128 - status


def _follow(screen: Screen, line: str) -> bool:
    """Show one line of DVC's output. Return False for a line before any stage, which the caller holds back."""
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


def _warn_of_earlier_stages(root: Path, screen: Screen) -> None:
    from tokenkiln.cli.status import outdated_before

    if earlier := outdated_before(root, screen.current_stages):
        screen.warned(
            f"these results are not current, since {', '.join(earlier)} must run first. Run `tokenkiln repro`."
        )


def _blame_settings(root: Path) -> None:
    """Raise our own error for a mistake in params.yaml, which DVC reads first and explains poorly."""
    from tokenkiln.pipeline.configure import plan_run

    plan_run(root)


def _report(root: Path) -> Report | None:
    try:
        return Report(root / "data/report")
    except KilnError:  # not pulled yet, or a script of the user's wrote it
        return None
