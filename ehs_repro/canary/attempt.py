"""One try of a scenario: the requests that it sends, and what was seen to happen."""

import functools
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..results import Condition
from .prose import Prose
from .reading import Saved
from .server import Facts, NoReplyError, RefusedError, Reply, Server
from .storage import Storage, paths_in


class NotApplicableError(Exception):
    """The scenario cannot arise on this server, or within the limits given."""


@dataclass
class Link:
    """All that stays the same while one server is up."""

    server: Server
    storage: Storage
    facts: Facts
    prose: Prose
    longest: int
    """Of a prompt."""
    tokens_sent: int = 0
    files_compared: int = 0
    counting: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Ask:
    saved: Saved
    options: dict[str, Any]
    replica: int | None
    goes_on: Callable[[], bool] = lambda: True
    patience: float | None = None
    """The seconds after which the client hangs up."""
    owes_a_path: bool = True
    files: int = 1
    in_full: bool = False
    reply: Reply | None = None


@dataclass
class Trial:
    link: Link
    replica: int | None
    is_light: bool
    spare_tokens: int
    """What is left of the round's load."""
    saved: list[Saved] = field(default_factory=list)
    conditions: set[Condition] = field(default_factory=set)
    unconfirmed: list[str] = field(default_factory=list)

    def prompt(self, length: int) -> list[int]:
        return self.link.prose.prompt(min(length, self.link.longest))

    def confirm(self, has_arisen: object, what: str, *conditions: Condition) -> None:
        if has_arisen:
            self.conditions.update(conditions)
        else:
            self.unconfirmed.append(what)

    def ask(self, tokens: list[int], reference: Saved | None = None, **options: Any) -> Ask:
        """A request, not yet sent. Unless it is given a salt, it gets no prefix hit."""
        self.saved.append(saved := Saved(tokens, reference=reference))
        usual = {"max_tokens": 1, "temperature": 0, "cache_salt": secrets.token_hex(16)}
        prompt = {} if options.keys() & {"messages", "prompt_embeds"} else {"prompt": tokens}
        return Ask(saved, usual | prompt | options, self.replica)

    def alone(self, tokens: list[int], reference: Saved | None = None, **options: Any) -> Saved:
        self.send(ask := self.ask(tokens, reference, **options))
        return ask.saved

    def send(self, *asks: Ask) -> None:
        self.together(*(functools.partial(self.play, ask) for ask in asks))

    def together(self, *jobs: Callable[[], object]) -> None:
        """On Ctrl-C it waits for them: hanging up on a waiting request kills some engines."""
        with ThreadPoolExecutor(len(jobs)) as pool:
            for future in [pool.submit(job) for job in jobs]:
                future.result()

    def play(self, ask: Ask) -> None:
        link, saved = self.link, ask.saved
        name = link.storage.new_name(saved.tokens)
        with link.counting:
            link.tokens_sent += ask.files * (len(saved.tokens) + ask.options["max_tokens"])
        body = {"model": link.facts.model} | ask.options
        try:
            ask.reply = link.server.generate(body, name, ask.replica, ask.goes_on, ask.patience)
        except RefusedError:
            link.storage.forget(name)
            raise
        except NoReplyError:
            link.storage.note_unanswered(name)
            raise
        first, *others = paths_in(ask.reply.told) or [""]
        if first:
            link.storage.collect(name, first, saved, ask.in_full)
        for other in others:
            link.storage.collect(name, other, Saved(saved.tokens))
        lacks_a_path = not first or len(others) + 1 < ask.files
        if lacks_a_path and ask.owes_a_path:
            named = f"only {len(others) + 1} of its {ask.files} files" if first else "no file"
            saved.report("missing-path", f"its reply names {named}")
        # A folder may hold a million files, so strays are looked for only once.
        if lacks_a_path or (not self.is_light and saved is self.saved[0]):
            for untold in link.storage.collect_untold(name, saved.tokens, lacks_a_path):
                self._take_untold(saved, untold, lacks_a_path)
        if saved.shape:  # Otherwise its file may still come.
            link.storage.forget(name)
        if ask.reply.is_late:
            raise link.server.no_reply("v1/completions")

    def _take_untold(self, saved: Saved, untold: Saved, was_expected: bool) -> None:
        saved.faults += untold.faults
        if not (was_expected or untold.faults):
            saved.report("stray-file", "it left a second file")
        elif saved.shape is None:
            saved.rows, saved.token_ids, saved.shape = untold.rows, untold.token_ids, untold.shape

    @contextmanager
    def counted(self, counter: str) -> Iterator[list[int]]:
        """Afterwards, the list holds how far the server's counter has risen."""
        before, risen = self.link.server.counters()[counter], list[int]()
        yield risen
        risen.append(self.link.server.counters()[counter] - before)
