"""A fake vLLM extraction server on loopback, for faults that cannot be injected into a real one.

Tests use it to check the behaviour of `canary` itself. Whether `canary` catches vLLM's bugs is
tested against real servers.
"""

import contextlib
import itertools
import json
import secrets
import threading
import time
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

COLUMNS, HIDDEN = 3, 64


def rows_of(tokens, weights=0):
    """Return fake hidden states, where each row depends on `weights` and on the tokens up to it."""
    seeds = itertools.accumulate(tokens, lambda s, t: zlib.crc32(b"%d" % t, s), initial=weights)
    rows = (np.random.default_rng(seed).standard_normal((COLUMNS, HIDDEN)) for seed in seeds)
    return np.array([*rows][1:], np.float32)


@dataclass
class FakeServer:
    """The fake server's settings and state. A test may change the fields while it runs."""

    folder: Path
    model: str = "first"
    weights: int = 0
    noise: float = 0.01
    key: str | None = None
    started_at: int | None = None
    uses_request_ids: bool = True
    uses_locks: bool = True
    reply_delay: float = 0
    write_delay: float = 0
    stream_status: int = 200
    corrupt: object = lambda rows, number: None
    """Modifies a file's rows in place before they are saved. Requests are numbered from 1."""
    before_request: object = lambda number: None
    url: str = ""
    authorizations: set = field(default_factory=set)
    numbers: object = field(default_factory=lambda: itertools.count(1))
    random: object = field(default_factory=lambda: np.random.default_rng(0))

    def describe(self, path):
        """Return the reply to a GET request for the model list, the version or the metrics."""
        if path == "/v1/models":
            return {"data": [{"id": self.model, "root": self.model, "max_model_len": 400}]}
        if path == "/version":
            return {"version": "0.36.0"}
        lines = ['vllm:cache_config_info{block_size="16",engine="0"} 1']
        lines += [f"process_start_time_seconds {self.started_at}"] if self.started_at else []
        return "\n".join(lines) + "\n"

    def generate(self, body, request_id):
        """Save the hidden states for a completion request, and return the reply."""
        self.before_request(number := next(self.numbers))
        time.sleep(self.reply_delay)
        tokens = tokenize(body) if "messages" in body else body["prompt"]
        rows = rows_of(tokens, self.weights)
        rows += self.noise * self.random.standard_normal(rows.shape, np.float32)
        self.corrupt(rows, number)
        name = request_id if self.uses_request_ids else secrets.token_hex(8)
        path = self.folder / f"cmpl-{name}-0.safetensors"
        if self.uses_locks:
            Path(f"{path}.lock").touch()
        tensors = {"hidden_states": rows, "token_ids": np.array(tokens)}
        if self.write_delay:
            threading.Timer(self.write_delay, save_file, (tensors, path)).start()
        else:
            save_file(tensors, path)
        return {"choices": [], "kv_transfer_params": {"hidden_states_path": str(path)}}


def tokenize(body):
    text = body["messages"][0]["content"] if "messages" in body else body["prompt"]
    return [zlib.crc32(word.encode()) % 30_000 + 1 for word in text.split()]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _answer(self):
        fake, authorization = self.server.fake, self.headers["Authorization"]
        fake.authorizations.add(authorization)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if fake.key and authorization != f"Bearer {fake.key}":
            return 401, "Unauthorized"
        if self.command == "GET":
            return 200, fake.describe(self.path)
        if self.path == "/tokenize":
            return 200, {"tokens": tokenize(body)}
        if not body.get("stream"):
            return 200, fake.generate(body, self.headers["X-Request-Id"])
        if fake.stream_status != 200:
            return fake.stream_status, f"EngineDeadError, for {authorization}"
        last = fake.generate(body, self.headers["X-Request-Id"])
        return 200, "".join(f"data: {json.dumps(each)}\n\n" for each in ({"choices": []}, last))

    def do_GET(self):
        status, answer = self._answer()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def fake_server(folder):
    """Run a fake server that saves its files in `folder`, and yield its `FakeServer`."""
    folder.mkdir()
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.fake = FakeServer(folder, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.fake
        server.shutdown()
