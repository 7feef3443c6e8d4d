"""The part of a standalone bug reproduction script that sends requests to `vllm serve`."""

import json
import socket
import subprocess
import sys
import time
from typing import Any

import requests

from .sampling import sampling_options
from .settings import ENGINE, REQUESTS


def run(model: Any) -> dict[str, Any]:
    """Start `vllm serve` on a free local port, send the requests, and return the replies."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", ENGINE.pop("model")]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    for name, value in {**ENGINE, "host": "127.0.0.1", "port": port}.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    server, replies = subprocess.Popen(command), {}
    try:
        while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.5)
        for name, request in REQUESTS.items():
            body = {"prompt": request["prompts"], "stream": request.get("stream", False)}
            body |= sampling_options(request) | {
                "kv_transfer_params": request.get("kv_transfer_params")
            }
            url = f"http://127.0.0.1:{port}/v1/completions"
            replies[name] = requests.post(url, json=body, proxies={"http": ""}).text
        time.sleep(2)
    finally:
        server.terminate()
    return replies
