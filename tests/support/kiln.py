"""A workspace to test in: stages run in this process for speed, or under the real DVC."""

import json
import os
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from tokenkiln import Workspace
from tokenkiln.commands.scaffold import create
from tokenkiln.stages.configure.run import configure
from tokenkiln.stages.table import STAGES

REPO = Path(__file__).parents[2]
SMOL = {"repo": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CHARS = {"tokenizer": {"char": True}, "template": "raw"}


def pairs(count, start=0):
    return [
        {"prompt": f"Say {i} twice{'!' * (i % 7)}", "answer": f" {i} {i}{'.' * (i % 5)}"}
        for i in range(start, start + count)
    ]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def runs(decode, tokens, mask):
    """The text of each run of targets."""
    groups = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    return [decode([token for token, _ in run]) for target, run in groups if target]


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


class Kiln:
    def __init__(self, root):
        self.root, self.data, self.env = root, root / "data", {}

    @classmethod
    def create(cls, root):
        create(root)
        return cls(root)

    @property
    def ws(self):
        return Workspace(self.root)

    def write(self, name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def source(self, rows, format="prompt_answer", name="rows.jsonl", **options):
        return {"path": self.write(name, rows), "format": format, **options}

    def params(self, params):
        self.write(
            "params.yaml", params if isinstance(params, str) else json.dumps(params, default=str, ensure_ascii=False)
        )

    def run(self, params, only=None):
        """Every stage but the report, or those named in `only`."""
        self.params(params)
        resolved = configure(self.root)
        for (stage, _), plan in resolved.plans.items():
            if stage in only.split() if only is not None else stage != "report":
                STAGES[stage].run(plan, resolved.site)
        return resolved

    def format(self, source, **params):
        """Format one source, named s, and return its examples."""
        self.run({**CHARS, "sources": {"s": source}, **params}, "download tokenizer format")
        return self.ws.examples("s")

    def texts(self, name="s"):
        ws = self.ws
        return [ws.decode(example.tokens) for example in ws.examples(name)]

    def targets(self, name="s"):
        ws = self.ws
        return [runs(ws.decode, example.tokens, example.mask) for example in ws.examples(name)]

    def json(self, path):
        return json.loads((self.data / path).read_bytes())

    def lines(self, path):
        return [json.loads(line) for line in (self.data / path).read_bytes().splitlines()]

    def start(self, *command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        return subprocess.Popen([str(word) for word in command], cwd=self.root, env=os.environ | self.env, **options)

    def shell(self, *command, ok=True):
        with self.start(*command) as process:
            output = process.communicate(timeout=600)[0]
        assert (process.returncode == 0) == ok, output
        assert "Traceback" not in output, output
        return output

    def cli(self, *arguments, ok=True):
        return self.shell("tokenkiln", *arguments, ok=ok)

    def stage(self, name, *arguments, ok=True):
        return self.shell(sys.executable, "-m", f"stages.{name}", *arguments, ok=ok)

    def repro(self, *arguments):
        """The stages that really ran, beside configure."""
        self.output = self.shell("dvc", "repro", *arguments)
        return set(re.findall(r"Running stage '(.*)'", self.output)) - {"configure"}

    def commit(self):
        self.shell("git", "add", "-A")
        self.shell("git", "commit", "-qm", "Save")
