"""The teacher stage beside vLLM's offline engine, and our client beside a vLLM server's own time, at top 100.

TOKENKILN_TEST_VLLM=PYTHON python -m benchmarks.teacher_vllm [alpaca] [alpaca_bfloat16] [xquad] [client]
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import vllm_peer
from benchmarks.common import SMALL, timed, workspace
from benchmarks.teacher import TeacherPass, alpaca_rows, xquad_questions
from tokenkiln.core import hub

ROUNDS = 3


def _beside_offline(root: Path, source: dict[str, Any], dtype: str) -> None:
    """The two sides take turns, so that a change in the machine's load meets both."""
    ours = TeacherPass(root, source, {"dtype": dtype})
    ids = [example.tokens.tolist() for example in ours.examples]
    with vllm_peer.offline(ours.ctx.locate_model(ours.plan.model.origin), dtype) as theirs:
        theirs(ids[:4], vllm_peer.TOP_100)
        rounds = [(theirs(ids, vllm_peer.TOP_100)[0], timed(ours.run)[0]) for _ in range(ROUNDS)]
    print(f"{ours.describe()}, {dtype}: " + ", ".join(f"vLLM {a:.1f} s / tokenkiln {b:.1f} s" for a, b in rounds))
    their_time, our_time = (median(times) for times in zip(*rounds, strict=True))
    print(f"  medians {their_time:.1f} s and {our_time:.1f} s: {their_time / our_time:.2f}x; {ours.share(our_time)}")


def alpaca(root: Path) -> None:
    _beside_offline(root, alpaca_rows(60), "float32")


def alpaca_bfloat16(root: Path) -> None:
    _beside_offline(root, alpaca_rows(60), "bfloat16")


def xquad(root: Path) -> None:
    _beside_offline(root, xquad_questions(root), "float32")


def client(root: Path) -> None:
    """The server's own time is that of a client which sends the same prompts, 16 at once, and reads no answer."""
    folder = hub.snapshot("teacher", SMALL, None, hub.MODEL_FILES)
    with vllm_peer.server(folder, "float32", root / "vllm.log") as url:
        ours = TeacherPass(root, alpaca_rows(60), {"engine": "vllm"}, {"servers": [url]})

        def send(example: Any) -> None:
            body = {"prompt": [example.tokens.tolist()], "max_tokens": 1, "temperature": 0, "prompt_logprobs": 100}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request, timeout=600) as answer:
                answer.read()

        rounds = []
        with ThreadPoolExecutor(16) as threads, ours.engine:
            for _ in range(ROUNDS):
                bare, start = timed(lambda: list(threads.map(send, ours.examples)))[0], time.process_time()
                rounds.append((bare, timed(ours.run)[0], time.process_time() - start))
    print(f"{ours.describe()}: " + ", ".join(f"bare {a:.1f} s / tokenkiln {b:.1f} s" for a, b, _ in rounds))
    bare, whole, busy = (median(times) for times in zip(*rounds, strict=True))
    print(
        f"  medians {bare:.1f} s and {whole:.1f} s: {whole / bare - 1:+.1%}. The client used {busy:.2f} s of one core: "
        f"{ours.examples.manifest.targets / busy:,.0f} stored positions a second"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (alpaca, alpaca_bfloat16, xquad, client)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
