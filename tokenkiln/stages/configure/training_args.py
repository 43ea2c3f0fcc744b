"""Checks a student's `args` and `lora` against the installed libraries, before anything runs."""

import json
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version

from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.files import read_remembered, user_cache, write_atomic

_SET_BY_THE_STAGE = (
    *("output_dir", "resume_from_checkpoint", "remove_unused_columns", "use_cpu"),
    *("base_model_name_or_path", "revision", "peft_type", "inference_mode"),
)
_LIST_OPTIONS = """
import dataclasses, importlib, json, sys
kind = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
print(json.dumps([field.name for field in dataclasses.fields(kind) if field.init]))
"""


def check_options(key: str, names: Iterable[str], package: str, kind: str) -> None:
    for name in names:
        if name in _SET_BY_THE_STAGE:
            raise KilnError(f"{key}.{name}: the train stage sets this itself.")
        if name not in (known := _options(package, kind)):
            raise KilnError(f"{key}.{name}: {kind} has no such option. {nearest(name, known)}")


def _options(package: str, kind: str) -> list[str]:
    """Importing the class takes seconds, so another process does that, once for each release of its package."""
    file = user_cache("training_args") / f"{package}-{version(package)}.json"
    if known := read_remembered(file, list[str]):
        return known
    command = [sys.executable, "-P", "-c", _LIST_OPTIONS, package, kind]
    asked = subprocess.run(command, capture_output=True, text=True, check=False)
    if asked.returncode:
        raise KilnError(f"students: {package} cannot be imported, so nothing can be trained.\n{asked.stderr}")
    write_atomic(file, asked.stdout.splitlines()[-1].encode())
    return json.loads(file.read_bytes())
