"""Sends the requests for one run of a test scenario, and collects the files that they save."""

import functools
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..results import Condition
from .prompts import PromptGenerator
from .reading import SavedFile
from .server import NoReplyError, RefusedError, Reply, Server, ServerInfo, endpoint_for
from .storage import Storage, paths_in


class NotApplicableError(Exception):
    """The scenario cannot run on this server or within the user's limits, so it is skipped."""


@dataclass
class Connection:
    """The HTTP client, file reader, server settings and counters that all scenarios share.

    A restart of the server needs a new instance.
    """

    server: Server
    storage: Storage
    info: ServerInfo
    prompts: PromptGenerator
    max_prompt_len: int
    """The longest prompt to send, which both --max-tokens and the server's limit bound."""
    tokens_sent: int = 0
    files_compared: int = 0
    counter_lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Request:
    """One completion request, and how the client behaves while it waits for the reply."""

    saved: SavedFile
    options: dict[str, Any]
    """The JSON body, without the model name."""
    replica: int | None
    """The data-parallel rank to send the request to, or None to let the server choose."""
    keep_streaming: Callable[[], bool] = lambda: True
    """Called after each streamed chunk. The client disconnects when it returns False."""
    hang_up_after: float | None = None
    """If set, the client disconnects after waiting this many seconds for data."""
    expects_path: bool = True
    """Whether a reply without the path of a saved file is a finding."""
    files: int = 1
    """The number of files that the request should save."""
    in_full: bool = False
    """Whether to keep the full hidden states instead of a low-dimensional projection."""
    reply: Reply | None = None


@dataclass
class Attempt:
    """One run of a scenario (a pattern of test requests), with the files that its requests saved.

    `conditions` holds the situations, such as a prefix cache hit, that were seen to occur.
    `replica` is the data-parallel rank to send the requests to, or None to let the server choose.
    """

    connection: Connection
    replica: int | None
    is_light: bool
    """Whether to send the smaller load that `--every` and `--rounds` use."""
    spare_tokens: int
    """The number of tokens left in the budget for this pass over the scenarios."""
    saved: list[SavedFile] = field(default_factory=list)
    conditions: set[Condition] = field(default_factory=set)
    unconfirmed: list[str] = field(default_factory=list)
    """Descriptions of what the scenario tried to trigger but could not observe."""

    def prompt(self, length: int) -> list[int]:
        """Return a new random prompt of `length` token ids, or fewer if that exceeds the limit.

        The limit comes from --max-tokens and the server's --max-model-len.
        """
        return self.connection.prompts.prompt(min(length, self.connection.max_prompt_len))

    def confirm(self, has_occurred: object, description: str, *conditions: Condition) -> None:
        """Record whether the scenario triggered the situation that it is meant to test.

        If `has_occurred`, add the situation's names, `conditions`, to the result. Otherwise the
        report will say "Could not confirm `description`".
        """
        if has_occurred:
            self.conditions.update(conditions)
        else:
            self.unconfirmed.append(description)

    def new_request(
        self, tokens: list[int], reference: SavedFile | None = None, **options: Any
    ) -> Request:
        """Build a request for the prompt `tokens`, with extra JSON `options`, without sending it.

        Its hidden states will be compared with `reference`, the file of an earlier request that
        starts with the same tokens. The request gets a random `cache_salt`, so it has no prefix
        cache hit unless `options` gives a salt.
        """
        self.saved.append(saved := SavedFile(tokens, reference=reference))
        defaults = {"max_tokens": 1, "temperature": 0, "cache_salt": secrets.token_hex(16)}
        prompt = {} if options.keys() & {"messages", "prompt_embeds"} else {"prompt": tokens}
        return Request(saved, defaults | prompt | options, self.replica)

    def send_alone(
        self, tokens: list[int], reference: SavedFile | None = None, **options: Any
    ) -> SavedFile:
        """Send one request with nothing else in flight, wait for it, and return its saved file.

        The file will be compared with `reference`, the file of an earlier request that starts with
        the same tokens.
        """
        self.send(request := self.new_request(tokens, reference, **options))
        return request.saved

    def send(self, *requests: Request) -> None:
        """Send the requests concurrently, and wait for all their replies and files."""
        self.run_concurrently(*(functools.partial(self.send_one, request) for request in requests))

    def run_concurrently(self, *jobs: Callable[[], object]) -> None:
        """Run each job in its own thread, and wait for all of them.

        The wait continues after Ctrl-C, because disconnecting a queued request kills the engine in
        some vLLM releases.
        """
        with ThreadPoolExecutor(len(jobs)) as pool:
            for future in [pool.submit(job) for job in jobs]:
                future.result()

    def send_one(self, request: Request) -> None:
        """Send a request from the calling thread, then read and remove the files that it saved."""
        connection, saved = self.connection, request.saved
        name = connection.storage.new_name(saved.tokens)
        with connection.counter_lock:
            connection.tokens_sent += request.files * (
                len(saved.tokens) + request.options["max_tokens"]
            )
        body = {"model": connection.info.model} | request.options
        try:
            request.reply = connection.server.generate(
                body, name, request.replica, request.keep_streaming, request.hang_up_after
            )
        except RefusedError:
            connection.storage.forget(name)
            raise
        except NoReplyError:
            connection.storage.note_unanswered(name)
            raise
        first, *others = paths_in(request.reply.transfer_params) or [""]
        if first:
            connection.storage.collect(name, first, saved, request.in_full)
        for other in others:
            connection.storage.collect(name, other, SavedFile(saved.tokens))
        is_path_missing = not first or len(others) + 1 < request.files
        if is_path_missing and request.expects_path:
            message = "the reply does not give the path of a saved file"
            if first:
                message = (
                    f"the reply gives paths for only {len(others) + 1} of {request.files} files"
                )
            saved.report("missing-path", message)
        # Listing a folder of a million files is slow. Unless a path is missing, look for extra
        # files only for the attempt's first request, and not under --every or --rounds.
        if is_path_missing or (not self.is_light and saved is self.saved[0]):
            for unreported in connection.storage.collect_unreported(
                name, saved.tokens, is_path_missing
            ):
                self._merge_unreported(saved, unreported, is_path_missing)
        if saved.shape:  # A request with no file yet stays pending, for later cleanup.
            connection.storage.forget(name)
        if request.reply.is_late:
            raise connection.server.no_reply(endpoint_for(body))

    def _merge_unreported(
        self, saved: SavedFile, unreported: SavedFile, was_expected: bool
    ) -> None:
        """Merge a file that was found on disk, but that no reply named, into its request's record.

        The faults of that file, `unreported`, are added to the request's record, `saved`.
        `was_expected` means that the reply left out a path. If the file is neither expected nor
        faulty, report it as an extra file. Otherwise the file supplies the request's rows, if the
        request has none yet.
        """
        saved.faults += unreported.faults
        if not (was_expected or unreported.faults):
            saved.report(
                "stray-file", "the server wrote an extra file that the reply does not name"
            )
        elif saved.shape is None:
            saved.rows, saved.token_ids, saved.shape = (
                unreported.rows,
                unreported.token_ids,
                unreported.shape,
            )

    @contextmanager
    def counter_increase(self, counter: str) -> Iterator[list[int]]:
        """Measure how much a /metrics counter rises during the `with` block.

        The yielded list is empty inside the block, and holds the increase afterwards.
        """
        before, increase = self.connection.server.counter(counter), list[int]()
        yield increase
        increase.append(self.connection.server.counter(counter) - before)
