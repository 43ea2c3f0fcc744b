"""Run a command, and stop it with all of its children as soon as standard input closes.

python supervisor.py COMMAND [ARGUMENT ...]

vLLM does not watch its parent, and a child of its own holds the GPU. The system closes a pipe however its writer ends,
so this stops the server even after `kill -9`. It exits once the whole process group is gone.
"""

import os
import select
import signal
import subprocess
import sys
import time

_POLL_S = 0.05
_GRACE_S = 10  # between SIGTERM and SIGKILL
_DYING_S = 30  # a killed process takes a while to give its GPU memory back


def _is_running(group: int) -> bool:
    """Say whether any process of a group is alive. One that has ended but is not yet reaped does not count."""
    import psutil

    for process in psutil.process_iter():
        try:
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
        except (OSError, psutil.Error):
            continue
    return False


def _stop(group: int) -> None:
    for how, patience in ((signal.SIGTERM, _GRACE_S), (signal.SIGKILL, _DYING_S)):
        try:
            os.killpg(group, how)
        except (ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended
            return
        deadline = time.monotonic() + patience
        while _is_running(group) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def main() -> None:
    """Run the command in this script's arguments, and exit with its status."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        sys.exit(f"{sys.argv[1]} cannot be run ({error.strerror}). Does the interpreter on its first line exist?")
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_S)[0]:
            pass
        if child.returncode and child.returncode < 0:  # it has left no last words
            print(f"It was ended by a signal: {signal.strsignal(-child.returncode)}", flush=True)
    finally:
        _stop(child.pid)
    sys.exit(child.wait())


if __name__ == "__main__":
    main()
