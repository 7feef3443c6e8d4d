"""Starts worker processes: forks of one that has imported vLLM, or new interpreters."""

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
from ..results import Card, Cause
from ..system import lifeline
from ..targets import Target
from ..virtual_gpu import GPU_MODEL_VARIABLE
from .child import Child, EndedError, FloodError
from .variables import FOR_CASES, require_gpu, worker_variables

Isolation = Literal["fork", "spawn"]

_IMPORT_SECONDS = 600
_FORK_SECONDS = 30


class CannotStartError(InputError):
    """The target's vLLM cannot be imported, so no case can run."""


class BrokenWorkerError(NoVerdictError):
    """Something that is not vLLM's fault keeps a worker from starting, or from answering."""

    def __init__(self, line: str, log: Path) -> None:
        raised = Raised.model_validate_json(line.removeprefix(BROKEN))
        super().__init__(raised.reason)
        self.cause: Cause = "harness" if raised.owner == "storage" else raised.owner
        self.missing, self.log = raised.missing, log


class StoppedError(Exception):
    """The run was interrupted."""


class Workers:
    def __init__(
        self,
        target: Target,
        directory: Path,
        device: Device = "virtual",
        isolation: Isolation = "fork",
        variables: dict[str, str] | None = None,
    ) -> None:
        self.target, self.directory, self.device = target, directory, device
        self.stopped = False
        self.imported_at = 0.0
        """By `time.monotonic`, when the parent of the forks had vLLM imported."""
        # Nothing shows that a process which has loaded NVIDIA's driver may fork.
        self._isolation = "spawn" if device == "cuda" else isolation
        self._scratch = tempfile.TemporaryDirectory(prefix="ehs-repro-", ignore_cleanup_errors=True)
        chosen = FOR_CASES | {"TMPDIR": self._scratch.name} | (variables or {})
        self._variables = worker_variables(target, device, Path(self._scratch.name), chosen)
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()
        self._parents: dict[Card, tuple[Child, socket.socket]] = {}
        """One for each card, since vLLM makes some of its choices as it is imported."""
        self._import_failure: Exception | None = None
        self._forking = {card: threading.Lock() for card in get_args(Card)}
        self._tracking = threading.Lock()

    def __enter__(self) -> "Workers":
        if self.device == "cuda":
            require_gpu(self.target)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        for card, forking in self._forking.items():
            with forking:
                self._drop_parent(card)
        self._scratch.cleanup()

    def stop(self) -> None:
        with self._tracking:
            self.stopped = True
            for child in self._children:
                child.kill()

    def start(self, log: Path, card: Card = "l40s") -> Child:
        """A child that has vLLM imported and waits for its job."""
        if self._isolation == "spawn":
            return self._spawn(log, card)
        with self._forking[card]:
            try:
                return self._fork(log, card)
            except (OSError, EndedError):  # The parent has died or hangs. Another takes over.
                self._drop_parent(card)
                return self._fork(log, card)

    def _await_ready(self, child: Child, seconds: float) -> Child:
        try:
            with self._tracking:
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

    def _spawn(self, log: Path, card: Card, *control: int) -> Child:
        if self._import_failure:
            raise self._import_failure
        (their_stdin, stdin), (output, their_output) = os.pipe(), os.pipe()
        process, life = lifeline.start(
            [self.target.python, "-m", "ehs_repro.worker", *control],
            pass_fds=control,
            stdin=their_stdin,
            stdout=their_output,
            stderr=their_output,
            env=self._variables | {GPU_MODEL_VARIABLE: card},
            cwd=self._scratch.name,
        )
        os.close(their_stdin)
        os.close(their_output)
        try:
            return self._await_ready(Child(stdin, output, life, log, process.wait), _IMPORT_SECONDS)
        except (EndedError, TimeoutError, FloodError) as error:
            if process.returncode < 0 and isinstance(error, EndedError):
                raise  # Killed from outside, which says nothing about the target.
            last_words = [*log.read_text(errors="replace").strip().splitlines(), ""][-2:][0]
            self._import_failure = CannotStartError(
                f"vLLM {self.target.version} cannot be started: {last_words[:300]} (log: {log})"
            )
            raise self._import_failure from error

    def _fork(self, log: Path, card: Card) -> Child:
        if card not in self._parents:
            control, theirs = socket.socketpair()
            with theirs:
                parent = self._spawn(self.directory / f"import-{card}.log", card, theirs.fileno())
            self._parents[card] = parent, control
            self.imported_at = time.monotonic()
        (their_stdin, stdin), (output, their_output) = os.pipe(), os.pipe()
        (their_life, life), (status, their_status) = os.pipe(), os.pipe()
        child = Child(stdin, output, life, log, lambda: _read_status(status))
        theirs_all = [their_stdin, their_output, their_life, their_status]
        try:
            socket.send_fds(self._parents[card][1], [b"f"], theirs_all)
        except OSError:
            pass  # With no reader, the wait below ends at once and closes the child's pipes.
        finally:
            for pipe in theirs_all:
                os.close(pipe)
        return self._await_ready(child, _FORK_SECONDS)

    def _drop_parent(self, card: Card) -> None:
        for part in self._parents.pop(card, ()):
            part.close()


def _read_status(pipe: int) -> int | None:
    with os.fdopen(pipe, "rb", buffering=0) as report:
        text = report.read(16) if select.select([report], [], [], 5)[0] else b""
    return int(text) if text else None
