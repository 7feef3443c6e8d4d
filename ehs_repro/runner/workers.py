"""Starts worker processes, either by forking a process that has imported vLLM or from scratch."""

import os
import select
import socket
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Literal, get_args

from ..errors import InputError, NoVerdictError
from ..formats.events import Raised
from ..formats.protocol import BROKEN, READY, Device
from ..installations import Installation
from ..results import Card, Cause
from ..system import lifeline
from ..virtual_gpu import GPU_MODEL_VARIABLE
from .child import Child, EndedError, FloodError
from .variables import FOR_CASES, require_gpu, worker_variables

Isolation = Literal["fork", "spawn"]

_IMPORT_SECONDS = 600
_FORK_SECONDS = 30


class CannotStartError(InputError):
    """The vLLM under test cannot be imported, so no case can run."""


class BrokenWorkerError(NoVerdictError):
    """A worker cannot start or answer, for a reason that is not a bug in vLLM.

    `line` is the worker's output line that describes the exception, and `log` is its log file.
    """

    def __init__(self, line: str, log: Path) -> None:
        raised = Raised.model_validate_json(line.removeprefix(BROKEN))
        super().__init__(raised.reason)
        self.cause: Cause = "harness" if raised.owner == "storage" else raised.owner
        self.missing, self.log = raised.missing, log


class StoppedError(Exception):
    """Raised in a thread that needs a worker after `Workers.stop` was called, as on Ctrl-C."""


class Workers:
    """Starts the worker processes for one vLLM installation, and kills them on exit.

    With "fork" isolation, a fork server imports vLLM once and forks a worker for each job. With
    "spawn", each worker is a new interpreter. `directory` holds the run's logs and saved files.
    """

    def __init__(
        self,
        installation: Installation,
        directory: Path,
        device: Device = "virtual",
        isolation: Isolation = "fork",
        variables: dict[str, str] | None = None,
    ) -> None:
        self.installation, self.directory, self.device = installation, directory, device
        self.stopped = False
        self.default_gpu_model: Card = "l40s"
        """The GPU model for jobs that need none. Using the cases' model saves an import of vLLM."""
        self.imported_at = 0.0
        """The `time.monotonic()` at which the latest fork server finished importing vLLM."""
        # Forking is not known to be safe in a process that has loaded the NVIDIA driver.
        self._isolation = "spawn" if device == "cuda" else isolation
        self._scratch = tempfile.TemporaryDirectory(prefix="ehs-repro-", ignore_cleanup_errors=True)
        self.chosen_variables = list(variables or ())
        """The names of the variables that the user set for vLLM."""
        chosen = FOR_CASES | {"TMPDIR": self._scratch.name} | (variables or {})
        self._variables = worker_variables(installation, device, Path(self._scratch.name), chosen)
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()
        self._fork_servers: dict[Card, tuple[Child, socket.socket]] = {}
        """The fork server and its control socket for each GPU model.

        Each GPU model needs its own, because vLLM makes some GPU-specific choices at import time.
        """
        self._import_failure: Exception | None = None
        self._fork_locks = {gpu_model: threading.Lock() for gpu_model in get_args(Card)}
        self._children_lock = threading.Lock()

    def __enter__(self) -> "Workers":
        if self.device == "cuda":
            require_gpu(self.installation)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        for gpu_model, lock in self._fork_locks.items():
            with lock:
                self._close_fork_server(gpu_model)
        self._scratch.cleanup()

    def stop(self) -> None:
        """Kill all workers and refuse to start more. Threads that wait for one get StoppedError."""
        with self._children_lock:
            self.stopped = True
            for child in self._children:
                child.kill()

    def start(self, log: Path, gpu_model: Card | None = None) -> Child:
        """Return a new worker that has imported vLLM and is waiting for its job."""
        gpu_model = gpu_model or self.default_gpu_model
        if self._isolation == "spawn":
            return self._spawn(log, gpu_model)
        with self._fork_locks[gpu_model]:
            try:
                return self._fork(log, gpu_model)
            except (OSError, EndedError):
                # The fork server has died or hangs. Replace it and try once more.
                self._close_fork_server(gpu_model)
                return self._fork(log, gpu_model)

    def _await_ready(self, child: Child, seconds: float) -> Child:
        """Wait up to `seconds` for the worker `child` to print READY, and return `child`.

        On any error, close the worker and raise.
        """
        try:
            with self._children_lock:
                if self.stopped:
                    raise StoppedError
                self._children.add(child)
            deadline = time.monotonic() + seconds
            while (line := child.next_marked_line(deadline)) != READY:
                if line.startswith(BROKEN):
                    self._import_failure = BrokenWorkerError(line, child.log)
                    raise self._import_failure
        except BaseException:
            child.close()
            if self.stopped:
                raise StoppedError from None
            raise
        return child

    def _spawn(self, log: Path, gpu_model: Card, *control: int) -> Child:
        """Start a new interpreter and wait until it has imported vLLM.

        If `control` holds a socket descriptor, the process becomes a fork server, which forks a
        worker for each request on that socket. If importing vLLM fails, later calls raise the same
        error without trying again.
        """
        if self._import_failure:
            raise self._import_failure
        (their_stdin, stdin), (output, their_output) = os.pipe(), os.pipe()
        process, life = lifeline.start(
            [self.installation.python, "-m", "ehs_repro.worker", *control],
            pass_fds=control,
            stdin=their_stdin,
            stdout=their_output,
            stderr=their_output,
            env=self._variables | {GPU_MODEL_VARIABLE: gpu_model},
            cwd=self._scratch.name,
        )
        os.close(their_stdin)
        os.close(their_output)
        try:
            return self._await_ready(Child(stdin, output, life, log, process.wait), _IMPORT_SECONDS)
        except (EndedError, TimeoutError, FloodError) as error:
            if process.returncode < 0 and isinstance(error, EndedError):
                # A signal killed the process, which does not show that vLLM cannot be imported.
                raise
            last_line = [*log.read_text(errors="replace").strip().splitlines(), ""][-2:][0]
            self._import_failure = CannotStartError(
                f"vLLM {self.installation.version} cannot be started: "
                f"{last_line[:300]} (log: {log})"
            )
            raise self._import_failure from error

    def _fork(self, log: Path, gpu_model: Card) -> Child:
        """Ask the fork server for a new worker, starting the server first if necessary."""
        if gpu_model not in self._fork_servers:
            control, theirs = socket.socketpair()
            with theirs:
                fork_server = self._spawn(
                    self.directory / f"import-{gpu_model}.log", gpu_model, theirs.fileno()
                )
            self._fork_servers[gpu_model] = fork_server, control
            self.imported_at = time.monotonic()
        (their_stdin, stdin), (output, their_output) = os.pipe(), os.pipe()
        (their_life, life), (status, their_status) = os.pipe(), os.pipe()
        child = Child(stdin, output, life, log, lambda: _read_status(status))
        their_pipes = [their_stdin, their_output, their_life, their_status]
        try:
            socket.send_fds(self._fork_servers[gpu_model][1], [b"f"], their_pipes)
        except OSError:
            # The fork server is gone. The wait below then fails at once and closes the pipes.
            pass
        finally:
            for pipe in their_pipes:
                os.close(pipe)
        return self._await_ready(child, _FORK_SECONDS)

    def _close_fork_server(self, gpu_model: Card) -> None:
        for part in self._fork_servers.pop(gpu_model, ()):
            part.close()


def _read_status(pipe: int) -> int | None:
    """Read a forked worker's exit status from its pipe. Return None if none arrives in time."""
    with os.fdopen(pipe, "rb", buffering=0) as report:
        text = report.read(16) if select.select([report], [], [], 5)[0] else b""
    return int(text) if text else None
