"""Ask DVC about the pipeline, and put the difference between two plans into words."""

import contextlib
import dataclasses
import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tokenkiln.core.dvc_files import read_stages
from tokenkiln.core.dvc_store import open_store
from tokenkiln.core.errors import KilnError
from tokenkiln.pipeline.registry import STAGES


def ask_dvc(root: Path, *arguments: str) -> str:
    """Return what a DVC command prints."""
    done = subprocess.run([sys.executable, "-m", "dvc", *arguments], cwd=root, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise KilnError(f"DVC cannot read the pipeline: {done.stderr.strip()}")
    return done.stdout


def upstream_stages(root: Path) -> dict[str, list[str]]:
    """Return the stages whose outputs each stage reads. The order is that of dvc.yaml, but upstream stages first."""
    dot, listed = ask_dvc(root, "dag", "--dot"), list(read_stages(root / "dvc.yaml"))
    upstream: dict[str, list[str]] = {name: [] for name in re.findall(r'^"(.*?)"', dot, re.MULTILINE)}
    for source, target in re.findall(r'^"(.*)" -> "(.*)"', dot, re.MULTILINE):
        upstream.setdefault(target, []).append(source)
    ordered: dict[str, list[str]] = {}

    def place(address: str) -> tuple[int, str]:
        name = address.partition("@")[0]
        return listed.index(name) if name in listed else len(listed), address

    def visit(addresses: list[str]) -> None:
        for address in sorted(addresses, key=place):
            if address not in ordered:
                visit(upstream[address])
                ordered[address] = sorted(upstream[address])

    visit(list(upstream))
    return ordered


def plan_md5(content: bytes) -> str:
    """Return the hash that dvc.lock has for a plan's file with this content."""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def locked_plan(root: Path, path: str, md5: str) -> bytes | None:
    """Return the plan that a stage last ran on, from its file or from DVC's cache, or None if neither has it."""
    if (root / path).exists() and plan_md5(content := (root / path).read_bytes()) == md5:
        return content
    store = open_store(root)
    return store.read(md5, remote=False) if store else None


def with_defaults(path: str, content: bytes) -> dict[str, object]:
    """Read a plan's file, and fill in the defaults that it leaves out."""
    stored, stage = json.loads(content), STAGES[path.split("/")[2].removesuffix(".json")]
    with contextlib.suppress(msgspec.ValidationError):  # another version's plan may have other fields
        stored["plan"] = dataclasses.asdict(msgspec.convert(stored["plan"], stage.plan_type))
    return stored


def plan_differences(key: str, old: object, new: object) -> Iterator[str]:
    """Describe each difference between two stored plans, or between their parts under `key`."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and not key and old.get("code") != new.get("code"):
        yield "its code changed"
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if key == "tasks" and name in old and name in new:
                yield from (f"task {name}: {change}" for change in plan_differences("", old[name], new[name]))
            elif key == "tasks":
                yield f"task {name} is {'new' if name in new else 'gone'}"
            elif name == "start" and old.get(name) and new.get(name):
                earlier = plan_differences("", old[name], new[name])
                yield from (f"from {new[name]['student']}: {change}" for change in earlier)
            elif key != "files":
                yield from plan_differences(name, old.get(name), new.get(name))
            elif name not in old:
                yield f"the file {name} is new"
            elif name not in new:
                yield f"the file {name} is gone"
            elif old[name] != new[name]:
                yield f"the file {name} changed"
    elif isinstance(old, dict) and new is None:
        yield f"{key} is gone"
    elif isinstance(new, dict) and old is None:
        yield f"{key} is new"
    else:
        change = f"{json.dumps(old)} → {json.dumps(new)}"
        yield f"{key}: {change}" if len(change) < 100 else f"{key} changed"
