"""A stand-in for a hosted model on loopback, which may also play a proxy. It counts a word as a token."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

STAGES = "tokenizer download generate format task pretokenize predict evaluate"


def completion(text="Yes", reason="stop", prompt=10, written=5, **message):
    choice = {"message": {"content": text, **message}, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": written}}


def refusal(status, message="No.", **error):
    return status, {"error": {"message": message, **error}}


def asked(body):
    return body["messages"][-1]["content"]


class Provider(ThreadingHTTPServer):
    """`answer` takes a request's body, and gives a status, JSON or bytes, and perhaps headers."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer=None, path="/v1", key=None, models=("big",)):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.path, self.key = answer or (lambda body: completion()), path, key
        self.listing = models and {"data": [{"id": name} for name in models]}
        self.bodies, self.keys, self.paths = [], set(), []
        self.host = f"http://127.0.0.1:{self.server_port}"
        self.url = self.host + path
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        """Closing the socket alone would leave the server's thread spinning on it, through all later tests."""
        self.stop()

    def handle_error(self, request, address):
        pass  # a client that gave up

    def take(self):
        """The prompts that it was asked since the last call."""
        prompts, self.bodies = sorted(map(asked, self.bodies)), []
        return prompts


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body):
        server, key, path = self.server, self.headers.get("Authorization"), urlsplit(self.path).path
        server.keys.add(key)
        server.paths.append(self.path)
        if server.key and key != f"Bearer {server.key}":
            return refusal(401, f"{key} is wrong")
        if body and path == f"{server.path}/chat/completions":
            server.bodies.append(body)
            return server.answer(body)
        return (200, server.listing) if server.listing and path == f"{server.path}/models" else refusal(404)

    def do_POST(self):
        status, answer, *headers = self._reply(
            json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "0")
        )
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in dict(*headers, **{"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_CONNECT = do_POST


def entry(server, **options):
    return {"engine": "openai", "served_as": "big", "url": server and server.url} | options


def questions(count):
    return [f"Q{number}" for number in range(count)]


def writing(kiln, server, prompts=4, runtime=None, **options):
    """The settings of a source `s` that the server answers. A prompt is a text or a list of messages."""
    prompts = questions(prompts) if isinstance(prompts, int) else prompts
    rows = [{"messages": [{"role": "user", "content": each}] if isinstance(each, str) else each} for each in prompts]
    source = kiln.source(rows, "messages", generate=entry(server, **options))
    return {"tokenizer": {"char": True}, "template": "chatml", "sources": {"s": source}, "runtime": runtime or {}}


def generate(kiln, server, *arguments, **options):
    """Have the server answer a source, and return the manifest of its samples."""
    kiln.run(writing(kiln, server, *arguments, **options), STAGES)
    return kiln.json("generated/s/manifest.json")


def dropped(kiln):
    return kiln.ws.examples("s").manifest.dropped


def predict(kiln, server, prompts=4, **task):
    """Score the server on a task whose answers are all Yes, and return the metrics."""
    rows = [{"prompt": text, "answer": "Yes"} for text in (questions(prompts) if isinstance(prompts, int) else prompts)]
    tasks = {"k": {"path": kiln.write("k.jsonl", rows)} | task}
    kiln.run({"tokenizer": {"char": True}, "tasks": tasks, "models": {"m": entry(server)}}, STAGES)
    return kiln.ws.metrics("m", "k")
