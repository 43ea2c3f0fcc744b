"""What a release promises: its names keep working, and its data keeps opening."""

import dataclasses
import inspect
import json
import re
import shutil
import typing

import pytest
import typer
from support.kiln import REPO, Kiln

import tokenkiln
from tokenkiln.cli import scaffold
from tokenkiln.cli.main import app
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.core.settings import key_of
from tokenkiln.pipeline.params import Params

# Written once, by the first release, and never to be made again: see its README.
VERSION_1 = REPO / "tests/fixtures/format_1"


def params_keys(kind=Params, prefix=""):
    for name, hint in typing.get_type_hints(kind).items():
        yield prefix + key_of(name)
        for inner in (hint, *typing.get_args(hint)):
            if dataclasses.is_dataclass(inner):
                yield from params_keys(inner, f"{prefix}{name}.")


def public_names():
    yield from (f"python {name}" for name in tokenkiln.__all__)
    methods = {
        f"Workspace.{name}": value
        for name, value in vars(tokenkiln.Workspace).items()
        if name == "__init__" or name[0] != "_"
    }
    for name, function in (
        methods | {"distillation_loss": tokenkiln.distillation_loss, "GenerationRequest": tokenkiln.GenerationRequest}
    ).items():
        yield from (f"python {name}({argument})" for argument in inspect.signature(function).parameters)
    yield from (f"command {flag}" for option in typer.main.get_command(app).params for flag in option.opts)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"params {key}" for key in params_keys())


def test_the_public_names():
    """Add a line for a new name. Never remove one."""
    assert sorted(public_names()) == (REPO / "tests/fixtures/public_names.txt").read_text().splitlines()


def test_every_params_key_is_documented():
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (REPO / "docs/params.md").read_text()))))
    assert {key.rpartition(".")[2] for key in params_keys()} - documented == set()


def test_a_format_1_workspace_opens():
    ws = tokenkiln.Workspace(VERSION_1)
    assert verify_workspace(VERSION_1, 0)
    example = ws.examples("s")[0]
    assert (ws.decode(example.tokens), example.mask.tolist()) == ("abc<|endoftext|>", [0, 0, 1, 1])
    assert [ws.decode(ids[:1]) for ids in ws.teacher("t", "s")[0].ids] == ["c", "<|endoftext|>"]
    assert ws.teacher("t", "s")[0].actual is None
    assert ws.examples("s").manifest.stored() == json.loads((VERSION_1 / "data/formatted/s/manifest.json").read_text())
    item = ws.dataset("train", "t")[0]
    assert (item["boundaries"].tolist(), item["teacher_ids"][:, 0].tolist()) == (
        [0, 4, 7],
        [71, 1, 70, 71],
    )
    assert ws.decode(ws.prompts("m", "k")[0].input_ids) == "ab"
    assert ws.metrics("m", "k")["accuracy"] == 0.5
    assert len(ws.batches("s", max_items=1)) == 1


def test_a_newer_format_says_to_upgrade(tmp_path):
    manifest = shutil.copytree(VERSION_1, tmp_path / "w") / "data/packed/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(tokenkiln.KilnError, match=r"format version 2.* upgrade tokenkiln"):
        tokenkiln.Workspace(tmp_path / "w").dataset()


def test_upgrading_a_workspace_loses_no_edit(tmp_path, monkeypatch):
    shipped = scaffold._shipped
    with monkeypatch.context() as patch:
        patch.setattr(
            scaffold, "_shipped", lambda parts: shipped(parts) | {"dvc.yaml": b"old", "stages/pack.py": b"old"}
        )
        kiln = Kiln.create(tmp_path)
    for name in ("params.yaml", "stages/pack.py", "conf/config.yaml"):
        kiln.write(name, "mine")
    assert "exists already" in kiln.cli("init", ".", ok=False)
    kiln.cli("init", ".", "--upgrade")
    assert all((tmp_path / name).read_bytes() == (REPO / name).read_bytes() for name in ("dvc.yaml", "stages/pack.py"))
    assert [(tmp_path / name).read_text() for name in ("params.yaml", "stages/pack.py.old1", "conf/config.yaml")] == [
        "mine"
    ] * 3
    assert not (tmp_path / "dvc.yaml.old1").exists()
