"""A vLLM server, as a client sees it."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import httpx2
from packaging.version import InvalidVersion, Version
from prometheus_client.parser import text_string_to_metric_families

from ..errors import InputError, did_you_mean
from ..system.redaction import redact, remember

_USUAL_BLOCK = 16
_SECONDS_TO_CONNECT = 10
# Only a reply says where a file is, so a late one is still awaited for this long, to remove it.
_SECONDS_FOR_A_LATE_REPLY = 10


class GoneError(InputError):
    """The server does not answer, or answers that it has failed."""

    def __init__(self, message: str, has_failed: bool = False) -> None:
        super().__init__(message)
        self.has_failed = has_failed


class NoReplyError(GoneError):
    """The server took longer than --timeout, and may still write the request's file."""


class RefusedError(InputError):
    """It turns a request down."""


class _HungUpError(Exception):
    """The client has run out of patience, as it meant to."""


@dataclass(frozen=True)
class Facts:
    release: str | None
    model: str
    limit: int
    block: int
    caches_prefixes: bool | None
    replicas: int | None
    """The last three come from /metrics, which a server may have switched off."""
    weights: str | None = None
    """The folder or Hub name that the model was loaded from."""
    started_at: float | None = field(default=None, compare=False)
    """When its process started, if /metrics says so."""


@dataclass(frozen=True)
class Reply:
    told: Any
    """Its `kv_transfer_params`."""
    output: list[int]
    prompt_logprobs: list[Any]
    cached_tokens: int
    is_late: bool = False


def _reply_of(chunks: list[dict[str, Any]]) -> Reply:
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    details = (chunks[-1].get("usage") or {}).get("prompt_tokens_details") or {}
    return Reply(
        told=[chunk["kv_transfer_params"] for chunk in chunks if chunk.get("kv_transfer_params")],
        output=[token for choice in choices for token in choice.get("token_ids") or ()],
        prompt_logprobs=(choices[0].get("prompt_logprobs") if choices else None) or [],
        cached_tokens=details.get("cached_tokens") or 0,
    )


def _address(given: str) -> httpx2.URL:
    try:
        url = httpx2.URL(given.strip() if "://" in given else f"http://{given.strip()}")
    except httpx2.InvalidURL as error:
        raise InputError(f"The URL is not valid: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("The URL has to be one such as http://localhost:8000.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") + "/", query=None)


class Server:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._key, self._timeout, address = key.strip(), timeout, _address(url)
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("The API key holds a character that HTTP cannot send.")
        remember(self._key)
        self.url = str(address.copy_with(username=None, password=None)).rstrip("/")
        self.requests = 0
        self._http = httpx2.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # vLLM closes an idle connection, and may do so as the next request is sent.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def no_reply(self, path: str) -> NoReplyError:
        return NoReplyError(
            f"{self.url} sent no reply to /{path} in {self._timeout:g} s; see --timeout."
        )

    def _require_success(self, response: httpx2.Response, path: str) -> None:
        if response.is_success:
            return
        if response.status_code in (401, 403):
            problem = "refuses the key" if self._key else "wants a key"
            raise InputError(f"{self.url} {problem}; set VLLM_API_KEY to the server's key.")
        said = " ".join(redact(response.read().decode(errors="replace")).split())
        message = f"{self.url} answers /{path} with {response.status_code}: {said:.300}"
        if response.is_server_error:
            raise GoneError(message, has_failed=response.status_code == 500)
        raise RefusedError(message)

    @contextmanager
    def _opened(
        self, path: str, body: Any = None, headers: Any = None, patience: float | None = None
    ) -> Iterator[httpx2.Response]:
        self.requests += 1
        method = "GET" if body is None else "POST"
        timeout = httpx2.Timeout(self._timeout, connect=min(self._timeout, _SECONDS_TO_CONNECT))
        timeout.read = patience or self._timeout + (_SECONDS_FOR_A_LATE_REPLY if headers else 0)
        try:
            with self._http.stream(
                method, path, json=body, headers=headers, timeout=timeout
            ) as response:
                self._require_success(response, path)
                yield response
        except httpx2.ReadTimeout:
            if patience:
                raise _HungUpError from None
            raise self.no_reply(path) from None
        except httpx2.HTTPError as error:
            why = str(error).removesuffix(".") or type(error).__name__
            raise GoneError(f"No server answers at {self.url}: {why}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RefusedError(f"{self.url} does not answer /{path} as vLLM does.") from None

    def _release(self) -> str | None:
        try:
            with self._opened("version") as response:
                return str(Version(json.loads(response.read())["version"]))
        except (RefusedError, InvalidVersion):
            return None

    def _samples(self) -> list[Any]:
        try:
            with self._opened("metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
                return [sample for family in families for sample in family.samples]
        except RefusedError:
            return []

    def counters(self) -> Counter[str]:
        """Each summed over the replicas. One that the server lacks is 0."""
        totals: Counter[str] = Counter()
        for sample in self._samples():
            if sample.name.startswith("vllm:") and sample.name.endswith(("_total", "_count")):
                totals[sample.name.removeprefix("vllm:")] += int(sample.value)
        return totals

    def describe(self, model: str | None) -> Facts:
        with self._opened("v1/models") as response:
            served = {each["id"]: each for each in json.loads(response.read())["data"]}
            bases = [name for name, each in served.items() if not each.get("parent")]
            if not model and len({served[name].get("root") for name in bases}) != 1:
                raise InputError(f"{self.url} serves {', '.join(served)}; choose with --model.")
            if (model := model or bases[0]) not in served:
                raise InputError(f"{self.url} has no model {model!r}.{did_you_mean(model, served)}")
            limit = int(served[served[model].get("parent") or model]["max_model_len"])
        samples = self._samples()
        caches = [each.labels for each in samples if each.name == "vllm:cache_config_info"]
        cache = caches[0] if caches else {}
        engines = {each.labels["engine"] for each in samples if each.labels.get("engine")}
        starts = [each.value for each in samples if each.name == "process_start_time_seconds"]
        return Facts(
            release=self._release(),
            model=model,
            limit=limit,
            block=int(size) if (size := cache.get("block_size", "")).isdigit() else _USUAL_BLOCK,
            caches_prefixes=cache.get("enable_prefix_caching") != "False" if cache else None,
            replicas=len(engines) or None,
            weights=served[model].get("root"),
            started_at=min(starts, default=None),
        )

    def tokenize(self, model: str, **what: Any) -> list[int]:
        with self._opened("tokenize", {"model": model} | what) as response:
            return [*map(int, json.loads(response.read())["tokens"])]

    def generate(
        self,
        body: dict[str, Any],
        name: str,
        replica: int | None,
        goes_on: Callable[[], bool],
        patience: float | None,
    ) -> Reply:
        """`goes_on` is asked after each chunk of a stream, and the client hangs up at a no."""
        path = "v1/chat/completions" if "messages" in body else "v1/completions"
        headers = {"X-Request-Id": name}
        if replica is not None:
            headers["X-data-parallel-rank"] = str(replica)
        deadline = time.monotonic() + self._timeout
        with suppress(_HungUpError), self._opened(path, body, headers, patience) as response:
            is_late = time.monotonic() > deadline
            if not body.get("stream"):
                return replace(_reply_of([json.loads(response.read())]), is_late=is_late)
            chunks = []
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line.removeprefix("data: ")))
                    if "error" in chunks[-1]:
                        raise GoneError(f"{self.url} ended a stream with an error.", True)
                    if not goes_on():
                        break
            return replace(_reply_of(chunks), is_late=is_late)
        return _reply_of([{}])
