"""Starts the real vLLM, on loopback, from the environment whose Python TOKENKILN_TEST_VLLM names."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PYTHON = os.environ.get("TOKENKILN_TEST_VLLM")
_ENVIRONMENT = {  # no usage reports, and no probe for the host's address
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_OFFLINE = """
import json, sys, time
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], dtype=sys.argv[2], max_logprobs=128, max_model_len=2048, enforce_eager=True)
for line in sys.stdin:
    sequences, settings = json.loads(line)
    prompts = [{"prompt_token_ids": ids} for ids in sequences]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.generate(prompts, SamplingParams(detokenize=False, **settings), use_tqdm=False)
    seconds = time.perf_counter() - start
    outputs = [list(output.token_ids) for result in results for output in result.outputs]
    print("\\nresult", json.dumps([seconds, outputs]), flush=True)
"""
TOP_100 = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 100, "flat_logprobs": True}  # its fastest way to them
Timed = tuple[float, list[list[int]]]  # seconds, and the tokens that were generated


@contextmanager
def _process(*arguments: str, **options: Any) -> Iterator[subprocess.Popen[str]]:
    if not PYTHON:
        sys.exit("Set TOKENKILN_TEST_VLLM to the Python of an environment that has vLLM.")
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | _ENVIRONMENT
    with subprocess.Popen([PYTHON, *arguments], env=environment, text=True, start_new_session=True, **options) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def result_of(script: str, *arguments: str) -> Any:
    """Runs a script there, which prints "result" and some JSON on one line."""
    with _process("-c", script, *arguments, stdout=subprocess.PIPE) as child:
        assert child.stdout
        return json.loads(next(line for line in child.stdout if line.startswith("result ")).removeprefix("result "))


@contextmanager
def server(folder: Path, dtype: str, log: Path) -> Iterator[str]:
    """Its address, once it answers. That takes a minute or more."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype {dtype} --max-logprobs 128 --max-model-len 2048 --enforce-eager"
    command = ["-m", "vllm.entrypoints.openai.api_server", "--model", str(folder), *flags.split()]
    with log.open("w") as output, _process(*command, stdout=output, stderr=output) as child:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while child.poll() is None and time.monotonic() < deadline:
            try:
                urllib.request.urlopen(f"{url}/v1/models", timeout=5).close()
                break
            except OSError:
                time.sleep(1)
        else:
            raise RuntimeError(f"vLLM did not start:\n{log.read_text()[-3000:]}")
        yield url


@contextmanager
def offline(folder: Path, dtype: str) -> Iterator[Callable[[list[list[int]], dict[str, Any]], Timed]]:
    """A function that times vLLM on these sequences, with these SamplingParams. Between calls vLLM is frozen."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with _process("-c", _OFFLINE, str(folder), dtype, **pipes) as child:

        def run(sequences: list[list[int]], settings: dict[str, Any]) -> Timed:
            assert child.stdin and child.stdout
            os.killpg(child.pid, signal.SIGCONT)
            print(json.dumps([sequences, settings]), file=child.stdin, flush=True)
            answer = next(line for line in child.stdout if line.startswith("result "))
            os.killpg(child.pid, signal.SIGSTOP)  # its idle processes poll, and would slow the other side
            return tuple(json.loads(answer.removeprefix("result ")))

        yield run
