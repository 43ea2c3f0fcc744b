"""Checks a student's `args` against the installed transformers, before anything runs."""

import json
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version

from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.files import read_remembered, user_cache, write_atomic

_SET_BY_THE_STAGE = ("output_dir", "resume_from_checkpoint", "remove_unused_columns", "use_cpu")
_LIST_OPTIONS = """
import dataclasses, json, transformers
print(json.dumps([field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init]))
"""


def check_training_args(key: str, names: Iterable[str]) -> None:
    for name in names:
        if name in _SET_BY_THE_STAGE:
            raise KilnError(f"{key}.{name}: the train stage sets this itself.")
        if name not in (known := _options()):
            raise KilnError(f"{key}.{name}: TrainingArguments has no such option. {nearest(name, known)}")


def _options() -> list[str]:
    """Importing the class takes seconds, so another process does that, once for each release of transformers."""
    file = user_cache("training_args") / f"{version('transformers')}.json"
    if known := read_remembered(file, list[str]):
        return known
    asked = subprocess.run([sys.executable, "-P", "-c", _LIST_OPTIONS], capture_output=True, text=True, check=False)
    if asked.returncode:
        raise KilnError(f"students: transformers cannot be imported, so nothing can be trained.\n{asked.stderr}")
    write_atomic(file, asked.stdout.splitlines()[-1].encode())
    return json.loads(file.read_bytes())
