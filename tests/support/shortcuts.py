"""Spares Hydra and DVC the work that they would repeat in the tests' own process. Real processes take no shortcut."""

import contextlib
import copy
import io
import json
from pathlib import Path
from unittest import mock

import hydra
import yaml
from dvc.utils.serialize import parse_yaml
from dvc.utils.serialize._yaml import _dump
from dvc.utils.strictyaml import validate


class _Composer:
    """Hydra composes each content of conf/ once for each list of choices."""

    def __init__(self):
        self._folder, self._options, self._composed = None, {}, {}

    @contextlib.contextmanager
    def initialize(self, folder, **options):
        self._folder, self._options = folder, options
        yield

    def compose(self, name, overrides):
        files = (path for path in sorted(Path(self._folder).rglob("*")) if path.is_file())
        content = tuple((str(path).removeprefix(self._folder), path.read_bytes()) for path in files)
        if (key := (content, name, *overrides)) not in self._composed:
            with hydra.initialize_config_dir(self._folder, **self._options):
                self._composed[key] = hydra.compose(name, overrides=overrides)
        return copy.deepcopy(self._composed[key])


def _parse(text, path, typ="safe"):
    """DVC's parser is pure Python, and reading dvc.lock after each stage would take half of these tests' time."""
    if not str(path).endswith("params.yaml"):  # where YAML 1.1 and 1.2 may differ
        with contextlib.suppress(yaml.YAMLError):
            return yaml.load(text, yaml.CSafeLoader) or {}
    return parse_yaml(text, path, typ)


_entries = {}


def _dump_by_entry(data, stream):
    """DVC writes all of dvc.lock after each stage. This gives the same bytes, but has it write each entry once."""
    if list(data) != ["schema", "stages"] or not data["stages"]:
        return _dump(data, stream)
    for number, (name, entry) in enumerate(data["stages"].items()):
        if (key := json.dumps([data["schema"], name, entry], default=repr)) not in _entries:
            _dump({"schema": data["schema"], "stages": {name: entry}}, text := io.StringIO())
            _entries[key] = text.getvalue()
        stream.write(_entries[key].partition("stages:\n")[2] if number else _entries[key])


_valid = set()


def _validate_once(data, schema, text=None, **place):
    """DVC checks dvc.yaml against its schema each time that it reads the file."""
    if text is None:
        return validate(data, schema, **place)
    if (id(schema), text) not in _valid:
        validate(data, schema, text, **place)
        _valid.add((id(schema), text))
    return data


@contextlib.contextmanager
def taken():
    composer = _Composer()
    with (
        mock.patch("tokenkiln.pipeline.params.initialize_config_dir", composer.initialize),
        mock.patch("tokenkiln.pipeline.params.compose", composer.compose),
        mock.patch("dvc.utils.serialize._yaml.parse_yaml", _parse),
        mock.patch("dvc.utils.serialize._yaml._dump", _dump_by_entry),
        mock.patch("dvc.utils.strictyaml.parse_yaml", _parse),
        mock.patch("dvc.utils.strictyaml.validate", _validate_once),
    ):
        yield
