"""A package index whose wheels of `vllm` hold nothing that runs, so no verdict comes from one."""

import http.server
import threading
import zipfile

from ehs_repro.targets import environments


class PackageIndex(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        self.wheels = folder / "vllm"
        self.wheels.mkdir()
        self.stalled, self.go_on = threading.Event(), threading.Event()
        self.go_on.set()
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=folder))

    def add(self, *releases):
        for release in releases:
            info = f"vllm-{release}.dist-info"
            with zipfile.ZipFile(self.wheels / f"vllm-{release}-py3-none-any.whl", "w") as wheel:
                wheel.writestr("vllm/__init__.py", "raise ImportError('not vLLM')")
                wheel.writestr("vllm/ballast", bytes(1 << 20))
                wheel.writestr(
                    f"{info}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}\n"
                )
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{info}/RECORD", "")

    def stall_installs(self):
        self.go_on.clear()

    def handle_error(self, request, address):
        pass  # Tests kill its clients.


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if environments.present():
            self.server.stalled.set()
            self.server.go_on.wait(120)
        super().do_GET()

    def log_message(self, *args):
        pass
