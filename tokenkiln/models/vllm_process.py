"""Start `vllm serve` for a model that has no server of the user's, and stop it again."""

import http.client
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import progress, say, warn
from tokenkiln.models import supervisor
from tokenkiln.models.ref import ModelRef

_HOST = "127.0.0.1"
_ENVIRONMENT = {  # no usage reports, and vLLM's own processes talk on loopback too
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
_POLL_S, _LONGEST_START_S = 0.2, 3600
_LINES_SHOWN = 15


@dataclass(frozen=True)
class OwnServer:
    """A vLLM server that this run has started."""

    url: str
    model: str  # the name under which it serves the model
    key: str = field(repr=False)  # made for this server alone, so that other users of the machine cannot use it


def find_program(key: str, ctx: RunContext) -> Path:
    """Return the `vllm` program that `runtime.vllm` names."""
    named = os.path.expanduser(ctx.runtime.vllm)
    if found := shutil.which(ctx.root / named if os.sep in named else named):
        return Path(found).absolute()
    raise KilnError(
        f'{key}: engine vllm needs vLLM, and there is no executable "{ctx.runtime.vllm}". Install it in an '
        "environment of its own and set runtime.vllm to its bin/vllm, or list a running server in runtime.servers."
    )


@contextmanager
def serving(
    program: Path, plan: ModelRef, ctx: RunContext, weights: Path, adapter: Path | None, vocab_size: int
) -> Iterator[OwnServer]:
    """Run a server for the model in the folder `weights` during this block. With an `adapter`, that is its base."""
    entry, log = plan.origin.key, ctx.work / "vllm.log"
    if not any(weights.glob("*.safetensors")):
        raise KilnError(
            f"{entry}: {weights} has no .safetensors weights to start vLLM with. Add them, or list a running server in "
            "runtime.servers."
        )
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    server = OwnServer(f"http://{_HOST}:{port}", entry, secrets.token_hex(16))
    # Of two equal flags the later counts, so the user's cannot open the server to the network.
    command = [str(program), "serve", str(weights), *shlex.split(ctx.runtime.vllm_args)]
    command += [*_flags(plan, adapter, vocab_size), "--host", _HOST, "--port", str(port)]
    say(f"{entry}: starting vLLM, whose log is {os.path.relpath(log)}")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        # In a session of its own, the supervisor outlives a signal to this process group, and then stops the server.
        process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_environment(program, ctx.runtime.device, server.key),
            start_new_session=True,
        )
    try:
        _wait_until_ready(entry, process, port, log)
        try:
            yield server
        finally:
            if process.poll() is not None:
                warn(f"{entry}: vLLM ended by itself. {_end_of(log)}")
    finally:
        process.communicate()  # closes the pipe, and waits until the GPU is free


def _flags(plan: ModelRef, adapter: Path | None, vocab_size: int) -> list[str]:
    name, origin = plan.origin.key, plan.base or plan.origin
    flags = ["--served-model-name", f"{name}.base" if adapter else name, "--max-logprobs", str(vocab_size)]
    flags += ["--generation-config", "vllm"]  # the model's own file could put a limit on every answer's length
    if origin.commit:
        flags += ["--revision", origin.commit]
    if plan.loading.dtype != "auto":
        flags += ["--dtype", plan.loading.dtype]
    if plan.loading.trust_remote_code:
        flags.append("--trust-remote-code")
    if adapter:
        config = json.loads((adapter / "adapter_config.json").read_bytes())
        rank = max([config.get("r") or 1, *(config.get("rank_pattern") or {}).values()])
        allowed = next((each for each in _LORA_RANKS if each >= rank), rank)
        flags += ["--enable-lora", "--max-lora-rank", str(allowed), "--lora-modules", f"{name}={adapter}"]
    return flags


def _environment(program: Path, device: str, key: str) -> dict[str, str]:
    environment = os.environ | _ENVIRONMENT | {"VLLM_API_KEY": key}
    environment["PATH"] = os.pathsep.join([str(program.parent), os.environ.get("PATH", "")])  # it runs ninja from there
    if device.startswith("cuda:"):
        index, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",")[index : index + 1] if visible else [str(index)]
        environment["CUDA_VISIBLE_DEVICES"] = "".join(cards)
    return environment


def _wait_until_ready(entry: str, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
    start, waited = time.monotonic(), 0
    with progress(f"{entry}: waiting for vLLM", None, "s") as advance:
        while not _is_healthy(port):
            if process.poll() is not None or waited > _LONGEST_START_S:
                raise KilnError(
                    f"{entry}: vLLM did not start. Flags such as --max-model-len or --tensor-parallel-size go in "
                    f"runtime.vllm_args. {_end_of(log)}"
                )
            time.sleep(_POLL_S)
            before, waited = waited, int(time.monotonic() - start)
            advance(waited - before)


def _is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _end_of(log: Path) -> str:
    """Quote the end of vLLM's log, with the errors before it, since its last lines say only that it failed."""
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines[:-_LINES_SHOWN] if "Error: " in line]
    shown = [*dict.fromkeys(errors[-3:]), *lines[-_LINES_SHOWN:]]
    return f"From {os.path.relpath(log)}:" + "".join(f"\n  {line[:400]}" for line in shown)
