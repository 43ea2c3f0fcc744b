"""A stand-in for the Hub's API, on loopback."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # repo → {commit: {file: bytes}}, newest last
        self.token = None  # if set, every request needs it
        self.fault = None  # "timeout", or an HTTP status
        self.refusals = 0  # this many listings are answered with HTTP 429
        self.fetched = set()  # the files that were downloaded
        self.drops = 0  # this many downloads of data files break off halfway
        self.bytes_sent = self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, repo, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(repo, {})[commit] = files
        return commit

    def handle_error(self, request, address):
        pass  # a client that gave up


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.server.drops and "ETag" in headers and not self.path.endswith("README.md"):
            self.server.drops -= 1
            self.wfile.write(body[: len(body) // 2])
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.server.bytes_sent += len(body)
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.fault == "timeout":
            return time.sleep(3)
        if hub.fault:
            return self._send(hub.fault, Retry_After=0)
        if hub.refusals and "/api/" in self.path:
            hub.refusals -= 1
            return self._send(429, Retry_After=0)
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._send(401, X_Error_Code="GatedRepo")
        pattern = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
        if not found or found[1] not in hub.commits:
            return self._send(404, X_Error_Code="RepoNotFound")
        repo, action, revision, path = found.groups()
        commit = list(hub.commits[repo])[-1] if revision in (None, "main") else revision
        if commit not in hub.commits[repo]:
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[repo][commit]
        if action in (None, "revision"):
            return self._send(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if action == "resolve":
            if self.command == "GET":
                hub.fetched.add(path)
            return self._file(files.get(path), commit)
        entries = {name: {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()}
        entries |= {f: {"type": "directory", "path": f, "oid": "0"} for name in files if (f := name.rpartition("/")[0])}
        if action == "paths-info":
            return self._send(
                200, [entries[name] for name in parse_qs(body.decode()).get("paths", []) if name in entries]
            )
        if path and entries.get(path, {}).get("type") != "directory":
            return self._send(404, X_Error_Code="EntryNotFound")
        deep = "recursive=true" in self.path.lower()
        self._send(
            200,
            [
                e
                for name, e in entries.items()
                if name.rpartition("/")[0] == path or (deep and name.startswith(f"{path}/".lstrip("/")))
            ],
        )

    def _file(self, content, commit):
        if content is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X_Repo_Commit": commit, "Accept_Ranges": "bytes"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            return self._send(
                206, content[start : end + 1], Content_Range=f"bytes {start}-{end}/{len(content)}", **headers
            )
        self._send(200, content, **headers)

    do_HEAD = do_POST = do_GET
