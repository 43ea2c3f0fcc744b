"""A stand-in for a vLLM server on loopback: a plain forward pass behind its API, and its faults on demand."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from support.architectures import build, plain_logits


class Vllm(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, model=None, name="tiny", root="/models/tiny", max_logprobs=20, max_model_len=512, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.name, self.root, self.key = model or build(), name, root, key
        self.max_logprobs, self.max_model_len = max_logprobs, max_model_len
        self.before = lambda body: None  # may return an HTTP status, "drop", "cut" or "abort" in place of the answer
        self.normalise = lambda logits: logits.log_softmax(1)
        self.adapters, self.knows_token_ids = [], True
        self.bodies, self.keys, self.delay = [], set(), 0
        self.running = self.most_running = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def work(self):
        """The prompts that it answered, apart from probes."""
        return [prompt for body in self.bodies if not is_probe(body) for prompt in body["prompt"]]

    def __exit__(self, *_):
        """Closing the socket alone would leave the server's thread spinning on it, through all later tests."""
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # a client that gave up

    def complete(self, body):
        k = body.get("prompt_logprobs")
        if body["model"] not in [self.name, *(adapter["id"] for adapter in self.adapters)]:
            return 404, f"The model `{body['model']}` does not exist."
        if k and k > self.max_logprobs:
            return 400, f"Requested prompt logprobs of {k}, which is greater than max allowed: {self.max_logprobs}"
        if max(map(len, body["prompt"])) + body["max_tokens"] > self.max_model_len:
            return 400, "max_tokens is too large"
        if len(body.get("stop", ())) > 4:
            return 400, "List should have at most 4 items"
        self.bodies.append(body)
        choices = [
            {"index": i, "prompt_logprobs": self._rows(prompt, k)} if k else {"index": i, **self._tokens(prompt, body)}
            for i, prompt in enumerate(body["prompt"])
        ]
        return 200, {"choices": choices[::-1]}

    def _rows(self, prompt, k):
        logprobs, rows = self.normalise(plain_logits(self.model, prompt)[:-1]).clamp(min=-9999), [None]
        for token, row, best in zip(prompt[1:], logprobs.tolist(), logprobs.topk(k).indices.tolist(), strict=True):
            rows.append({str(i): {"logprob": row[i] if row[i] == row[i] else None} for i in [token, *best]})
        return rows

    def _tokens(self, prompt, body):
        assert body["repetition_penalty"] == 1
        if "logprobs" in body:
            row = self.normalise(plain_logits(self.model, prompt)[-1:])[0]
            ids = body["logprob_token_ids"] if self.knows_token_ids else row.topk(body["logprobs"]).indices.tolist()
            return {"logprobs": {"top_logprobs": [{f"token_id:{i}": float(row[i]) for i in [int(row.argmax()), *ids]}]}}
        tokens, seeded = [], torch.Generator().manual_seed(body.get("seed", 0))
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            logits = plain_logits(self.model, prompt + tokens)[-1]
            if body["temperature"]:
                tokens.append(int(torch.multinomial((logits / body["temperature"]).softmax(0), 1, generator=seeded)))
            else:
                tokens.append(int(logits.argmax()))
        return {"token_ids": tokens, "finish_reason": "stop" if tokens[-1] in body["stop_token_ids"] else "length"}


def is_probe(body):
    return len(body["prompt"]) == 1 and body["prompt"][0][:3] == [56, 76, 73]  # "The"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, answer, cut=False):
        content = json.dumps({"error": {"message": answer}} if isinstance(answer, str) else answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if cut else content)

    def _allowed(self):
        self.server.keys.add(self.headers.get("Authorization"))
        if self.server.key and self.headers.get("Authorization") != f"Bearer {self.server.key}":
            self._send(401, f"{self.headers.get('Authorization')} is not the key")
            return False
        return True

    def do_GET(self):
        server = self.server
        if self.path == "/health":
            self._send(200, {})
        elif self._allowed():
            model = {"id": server.name, "root": server.root, "max_model_len": server.max_model_len}
            if self.path == "/v1/models":
                self._send(200, {"data": [model, *server.adapters]})
            elif self.path == "/version":
                self._send(200, {"version": "0.32.0"})
            else:
                self._send(404, "Not Found")

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._allowed():
            return
        with server.lock:
            server.running += 1
            server.most_running = max(server.most_running, server.running)
            fault = server.before(body)
        time.sleep(server.delay)
        with server.lock:
            answer = (fault, "not now") if isinstance(fault, int) else server.complete(body)
            server.running -= 1
        if fault == "abort":  # as on SIGTERM
            for choice in answer[1]["choices"]:
                choice.update(finish_reason="abort", token_ids=choice.get("token_ids", [])[:1])
        if fault == "drop":
            self.connection.shutdown(socket.SHUT_RDWR)
        else:
            self._send(*answer, cut=fault == "cut")
