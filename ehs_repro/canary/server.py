"""The HTTP client that `canary` uses to talk to a vLLM server."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import httpx2
from packaging.version import InvalidVersion, Version
from prometheus_client.parser import text_string_to_metric_families

from ..errors import InputError, did_you_mean
from ..system.redaction import redact, remember

_DEFAULT_BLOCK_SIZE = 16
_SECONDS_TO_CONNECT = 10
# Only the reply gives a file's path. Keep waiting this long after --timeout, so that the file of a
# late reply can still be removed.
_SECONDS_FOR_A_LATE_REPLY = 10


class ServerGoneError(InputError):
    """The server did not answer, or answered with a server error."""

    def __init__(self, message: str, has_failed: bool = False) -> None:
        super().__init__(message)
        self.has_failed = has_failed
        """Whether the server itself reported the failure, with HTTP 500 or an error in a stream."""


class NoReplyError(ServerGoneError):
    """The server took longer than --timeout, and may still write the request's file."""


class RefusedError(InputError):
    """The server rejected a request, or its reply was not in vLLM's format."""


class _HungUpError(Exception):
    """The client disconnected on purpose, after the request's `hang_up_after` seconds."""


@dataclass(frozen=True)
class ServerInfo:
    """The server's settings, as far as its HTTP API reveals them.

    `block_size`, `caches_prefixes` and `replicas` come from /metrics. If that endpoint is off, the
    block size is assumed to be 16 and the other two are None.
    """

    release: str | None
    model: str
    max_model_len: int
    block_size: int
    caches_prefixes: bool | None
    replicas: int | None
    weights: str | None = None
    """The folder or Hub name that the model was loaded from."""
    started_at: float | None = field(default=None, compare=False)
    """The start time of the server's process, if /metrics reports it."""


@dataclass(frozen=True)
class Reply:
    """The parts of a completion response that `canary` uses."""

    transfer_params: Any
    """The `kv_transfer_params` of each response chunk, which hold the paths of the saved files."""
    output: list[int]
    """The generated token ids, if the request asked for them."""
    prompt_logprobs: list[Any]
    cached_tokens: int
    is_late: bool = False
    """Whether the reply arrived after --timeout."""


def endpoint_for(body: dict[str, Any]) -> str:
    return "v1/chat/completions" if "messages" in body else "v1/completions"


def _reply_of(chunks: list[dict[str, Any]]) -> Reply:
    """Merge the JSON chunks of a response into a `Reply`. An unstreamed response is one chunk."""
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    details = (chunks[-1].get("usage") or {}).get("prompt_tokens_details") or {}
    return Reply(
        transfer_params=[
            chunk["kv_transfer_params"] for chunk in chunks if chunk.get("kv_transfer_params")
        ],
        output=[token for choice in choices for token in choice.get("token_ids") or ()],
        prompt_logprobs=(choices[0].get("prompt_logprobs") if choices else None) or [],
        cached_tokens=details.get("cached_tokens") or 0,
    )


def _address(given: str) -> httpx2.URL:
    """Return the server's base URL, given an address with or without a scheme and `/v1`."""
    try:
        url = httpx2.URL(given.strip() if "://" in given else f"http://{given.strip()}")
    except httpx2.InvalidURL as error:
        raise InputError(f"The URL is not valid: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(
            "The URL must have a host and use http or https, as in http://localhost:8000."
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") + "/", query=None)


class Server:
    """An HTTP client for one vLLM server. Its error messages never contain the API key."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._key, self._timeout, address = key.strip(), timeout, _address(url)
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                "VLLM_API_KEY contains a character that is not allowed in an HTTP header."
            )
        remember(self._key)
        self.url = str(address.copy_with(username=None, password=None)).rstrip("/")
        self.requests = 0
        self._http = httpx2.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # Never reuse a connection: vLLM may close an idle one just as a request is sent.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def no_reply(self, path: str) -> NoReplyError:
        """Return the error to raise when a request to `path` times out."""
        return NoReplyError(
            f"{self.url} sent no reply to /{path} in {self._timeout:g} s. If the server is only "
            "slow, raise --timeout."
        )

    def _require_success(self, response: httpx2.Response, path: str) -> None:
        if response.is_success:
            return
        if response.status_code in (401, 403):
            problem = "rejected the API key" if self._key else "requires an API key"
            raise InputError(f"{self.url} {problem}; set VLLM_API_KEY to the server's key.")
        text = " ".join(redact(response.read().decode(errors="replace")).split())
        message = f"{self.url} answered /{path} with HTTP {response.status_code}: {text:.300}"
        if response.is_server_error:
            raise ServerGoneError(message, has_failed=response.status_code == 500)
        raise RefusedError(message)

    @contextmanager
    def _opened(
        self, path: str, body: Any = None, headers: Any = None, hang_up_after: float | None = None
    ) -> Iterator[httpx2.Response]:
        """Open a GET request, or a POST if there is a body, and yield the successful response.

        If `hang_up_after` is set, disconnect after that many seconds without data. Network errors,
        and errors from parsing the response inside the `with` block, are converted to this module's
        exceptions.
        """
        self.requests += 1
        method = "GET" if body is None else "POST"
        timeout = httpx2.Timeout(self._timeout, connect=min(self._timeout, _SECONDS_TO_CONNECT))
        timeout.read = hang_up_after or self._timeout + (
            _SECONDS_FOR_A_LATE_REPLY if headers else 0
        )
        try:
            with self._http.stream(
                method, path, json=body, headers=headers, timeout=timeout
            ) as response:
                self._require_success(response, path)
                yield response
        except httpx2.ReadTimeout:
            if hang_up_after:
                raise _HungUpError from None
            raise self.no_reply(path) from None
        except httpx2.HTTPError as error:
            why = str(error).removesuffix(".") or type(error).__name__
            raise ServerGoneError(f"No server answers at {self.url}: {why}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RefusedError(
                f"The reply from {self.url}/{path} is not in vLLM's format. "
                "Check that the URL is that of a vLLM server."
            ) from None

    def _release(self) -> str | None:
        try:
            with self._opened("version") as response:
                return str(Version(json.loads(response.read())["version"]))
        except (RefusedError, InvalidVersion):
            return None

    def _samples(self) -> list[Any]:
        """Return the Prometheus samples from /metrics, or an empty list if the endpoint is off."""
        try:
            with self._opened("metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
                return [sample for family in families for sample in family.samples]
        except RefusedError:
            return []

    def counter(self, name: str) -> int:
        """Return the /metrics counter `vllm:<name>`, summed over replicas, or 0 if it is absent."""
        return sum(int(each.value) for each in self._samples() if each.name == f"vllm:{name}")

    def describe(self, model: str | None) -> ServerInfo:
        """Query the server's settings for `model`, which may be None if it serves only one."""
        with self._opened("v1/models") as response:
            served = {each["id"]: each for each in json.loads(response.read())["data"]}
            bases = [name for name, each in served.items() if not each.get("parent")]
            if not model and len({served[name].get("root") for name in bases}) != 1:
                raise InputError(f"{self.url} serves {', '.join(served)}; choose one with --model.")
            if (model := model or bases[0]) not in served:
                raise InputError(f"{self.url} has no model {model!r}.{did_you_mean(model, served)}")
            max_model_len = int(served[served[model].get("parent") or model]["max_model_len"])
        samples = self._samples()
        caches = [each.labels for each in samples if each.name == "vllm:cache_config_info"]
        cache = caches[0] if caches else {}
        engines = {each.labels["engine"] for each in samples if each.labels.get("engine")}
        starts = [each.value for each in samples if each.name == "process_start_time_seconds"]
        return ServerInfo(
            release=self._release(),
            model=model,
            max_model_len=max_model_len,
            block_size=int(size)
            if (size := cache.get("block_size", "")).isdigit()
            else _DEFAULT_BLOCK_SIZE,
            caches_prefixes=cache.get("enable_prefix_caching") != "False" if cache else None,
            replicas=len(engines) or None,
            weights=served[model].get("root"),
            started_at=min(starts, default=None),
        )

    def tokenize(self, model: str, **fields: Any) -> list[int]:
        with self._opened("tokenize", {"model": model} | fields) as response:
            return [*map(int, json.loads(response.read())["tokens"])]

    def generate(
        self,
        body: dict[str, Any],
        name: str,
        replica: int | None,
        keep_streaming: Callable[[], bool],
        hang_up_after: float | None,
    ) -> Reply:
        """Send a completion or chat request with the request id `name`, and return the reply.

        `replica` is the data-parallel rank to send it to, or None for any. The client disconnects
        early if `keep_streaming` returns False after a streamed chunk, or if no data arrives for
        `hang_up_after` seconds. In the second case the reply is empty.
        """
        path = endpoint_for(body)
        headers = {"X-Request-Id": name}
        if replica is not None:
            headers["X-data-parallel-rank"] = str(replica)
        deadline = time.monotonic() + self._timeout
        with suppress(_HungUpError), self._opened(path, body, headers, hang_up_after) as response:
            is_late = time.monotonic() > deadline
            if not body.get("stream"):
                return replace(_reply_of([json.loads(response.read())]), is_late=is_late)
            chunks = []
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunks.append(json.loads(line.removeprefix("data: ")))
                    if "error" in chunks[-1]:
                        raise ServerGoneError(f"{self.url} ended a stream with an error.", True)
                    if not keep_streaming():
                        break
            return replace(_reply_of(chunks), is_late=is_late)
        return _reply_of([{}])
