"""Runs a command's code in the test's own process, which spares it the seconds that importing torch takes."""

import contextlib
import io
import os
import runpy
import shlex
import sys
from unittest import mock

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.stage.exceptions import StageCmdFailedError
from dvc.stage.run import cmd_run

from tokenkiln.cli.main import main


@contextlib.contextmanager
def as_a_process(root, env):
    """Gives the folder, the environment and one stream for all output."""
    output = io.StringIO()
    with (
        contextlib.chdir(root),
        mock.patch.dict(os.environ, env),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        yield output


def _succeeds(function, arguments):
    try:
        with mock.patch.object(sys, "argv", ["tokenkiln", *map(str, arguments)]):
            function()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return not stop.code
    return True


def command(*arguments):
    return _succeeds(main, arguments)


def script(stage, *arguments):
    """The workspace's own script for this stage."""
    return _succeeds(lambda: runpy.run_path(f"stages/{stage}.py", run_name="__main__"), arguments)


def repro(targets, pull):
    """The real DVC decides what runs, and only its starting of a process is replaced. None if it fails."""
    ran = set()

    def run_here(executable, cmd, **_):
        python, flag, module, *arguments = shlex.split(cmd)
        assert (python, flag) == ("python", "-m")
        if not script(module.removeprefix("stages."), *arguments):
            raise StageCmdFailedError(cmd, 1)

    def note(stage, **options):
        ran.add(stage.addressing)
        cmd_run(stage, **options)

    with mock.patch("dvc.stage.run._run", run_here), mock.patch("dvc.stage.run.cmd_run", note), Repo() as repo:
        try:
            repo.reproduce(list(targets) or "dvc.yaml", pull=pull)
        except DvcException as error:
            print(error, error.__cause__ or "")
            return None
    return ran
