"""A local package index for testing installation.

Its `vllm` wheels raise ImportError when imported, so no case can get a verdict from them.
"""

import html
import http.server
import threading
import zipfile
from urllib.parse import quote

from ehs_repro.installations import environments


class PackageIndex(http.server.ThreadingHTTPServer):
    """An index server on loopback. Set `refusal` to an HTTP status to fail every request."""

    def __init__(self, folder):
        self.wheels = folder / "vllm"
        self.wheels.mkdir()
        self.pythons, self.refusal = {}, None
        self.stalled, self.resume = threading.Event(), threading.Event()
        self.resume.set()
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=folder))

    def add(self, *releases, tag="py3-none-any", python=""):
        """Publish a wheel for each release, with `python` as its Requires-Python specifier."""
        for release in releases:
            self.pythons[name := f"vllm-{release}-{tag}.whl"] = python
            info = f"vllm-{release}.dist-info"
            with zipfile.ZipFile(self.wheels / name, "w") as wheel:
                wheel.writestr("vllm/__init__.py", "raise ImportError('not vLLM')")
                wheel.writestr("vllm/ballast", bytes(1 << 20))
                wheel.writestr(
                    f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}\n"
                )
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{info}/RECORD", "")

    def stall_installs(self):
        """Hold the requests of an install until `resume` is set. The first one sets `stalled`."""
        self.resume.clear()

    def handle_error(self, request, address):
        pass  # Broken connections are expected, because tests kill the clients.


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if environments.cached_releases():
            self.server.stalled.set()
            self.server.resume.wait(120)
        if self.server.refusal:
            self.send_error(self.server.refusal)
        else:
            super().do_GET()

    def list_directory(self, path):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        for name, python in self.server.pythons.items():
            needs = f'data-requires-python="{html.escape(python)}"' * bool(python)
            self.wfile.write(f'<a href="{quote(name)}" {needs}>{name}</a>'.encode())

    def log_message(self, *args):
        pass
