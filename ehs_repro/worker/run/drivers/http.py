"""Sends a case's requests to `vllm serve`, as completions and chat completions.

The harness cannot step a server's engine. So `arrive_step` and `abort_step` count scheduled
batches: a request is sent, or its connection is closed, once that many batches have been scheduled.
It happens sooner if no other request is in flight.
"""

import asyncio
import base64
import io
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import torch

from ....cases import Adapter
from ....formats.events import Scheduled
from ...compat.requests import MAX_LOGPROBS, sampling_options
from ...compat.server import HOST, MODEL_NAME, Server
from ...errors import ServerError
from ...models.tokenizer import text_of
from ...process import event_log
from .adapters import Adapters
from .client import Client
from .expected_outputs import Call, ExpectedOutput

_STREAM = "text/event-stream"
_TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1


def _encoded(embeddings: torch.Tensor) -> str:
    """Encode prompt embeddings as the API expects them: `torch.save` output in base64."""
    torch.save(embeddings, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def _body(call: Call, with_logprobs: bool) -> dict[str, Any]:
    """Return the JSON body of the HTTP request for a call."""
    request = call.request
    body = sampling_options(request.n, call.max_tokens, call.stop) | call.sampling
    body |= request.model_dump(include={"cache_salt", "priority"}, exclude_defaults=True)
    body |= {
        "model": request.adapter.name if request.adapter else MODEL_NAME,
        "request_id": call.name,
        "stream": request.stream,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "kv_transfer_params": call.transfer_params or None,
    }
    if request.tools:
        body |= {"tools": [_TOOL], "tool_choice": "auto"}
    if request.chat:
        return body | {"messages": [{"role": "user", "content": text_of(call.outputs[0].prompt)}]}
    body["logprobs"] = MAX_LOGPROBS if with_logprobs else None
    if request.prompt_embeds:
        return body | {"prompt_embeds": [_encoded(each["prompt_embeds"]) for each in call.inputs]}
    return body | {"prompt": [each["prompt_token_ids"] for each in call.inputs]}


def _logprobs(choice: dict[str, Any]) -> list[dict[int, float]]:
    return [
        {int(token.removeprefix("token_id:")): value for token, value in top_logprobs.items()}
        for top_logprobs in (choice.get("logprobs") or {}).get("top_logprobs", ())
    ]


def _record_choice(choice: dict[str, Any], call: Call) -> ExpectedOutput:
    """Log the tokens and logprobs in one entry of an OpenAI-style reply's `choices` list.

    Return the completion of `call` that the entry belongs to.
    """
    expected = call.outputs[choice["index"]]
    finish_reason, stop_reason = choice.get("finish_reason"), choice.get("stop_reason")
    expected.answer(choice.get("token_ids") or [], _logprobs(choice), finish_reason, stop_reason)
    if call.stop and stop_reason == call.stop:
        expected.reach("stop-string")
    return expected


async def _replies(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yield the response's JSON body or, for a streamed response, each of its chunks."""
    if response.content_type != _STREAM:
        yield await response.json()
        return
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


class _Conversation:
    """Sends a list of API calls over one HTTP session, and aborts those that the case says to."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        client: Client,
        adapters: Adapters,
        with_logprobs: bool,
    ) -> None:
        self._session, self._client, self._with_logprobs = session, client, with_logprobs
        self._adapters = adapters
        self._sent: dict[Call, asyncio.Task[None]] = {}
        self._steps = self._log_position = 0

    async def _send(self, call: Call) -> None:
        request = call.request
        reply_params: list[dict[str, Any]] = []
        path = "/v1/chat/completions" if request.chat else "/v1/completions"
        headers = {} if request.rank is None else {"X-data-parallel-rank": str(request.rank)}
        body = _body(call, self._with_logprobs)
        answered: set[ExpectedOutput] = set()
        async with self._session.post(path, json=body, headers=headers) as response:
            for expected in call.outputs if response.content_type == _STREAM else ():
                expected.reach("streamed")
            async for reply in _replies(response):
                if "choices" not in reply:
                    raise ServerError(f"the server returned an error: {reply.get('error', reply)}")
                answered.update(_record_choice(choice, call) for choice in reply["choices"])
                parts = (reply, *reply["choices"])
                reply_params += filter(None, (part.get("kv_transfer_params") for part in parts))
        for expected in answered if len({each.index for each in answered}) > 1 else ():
            expected.reach("several-prompts")
        self._client.receive(call, reply_params)

    async def _load(self, adapter: Adapter) -> None:
        """Load an adapter. If it replaces another's weights, wait for all earlier calls first."""
        if self._adapters.would_replace(adapter):
            await asyncio.gather(*self._sent.values())
        body: dict[str, Any] = {"load_inplace": True} if self._adapters.save(adapter) else {}
        body |= {
            "lora_name": adapter.name,
            "lora_path": str(self._adapters.as_loaded(adapter).folder),
        }
        async with self._session.post("/v1/load_lora_adapter", json=body) as response:
            if not response.ok:
                raise ServerError(f"the server did not load an adapter: {await response.text()}")

    def _step(self) -> int:
        """Return the current step, which is the number of batches that the server has scheduled.

        An idle server schedules nothing, so `run` advances the count to the step of the next
        arrival or abort whenever no request is in flight. The result includes those advances.
        """
        events, self._log_position = event_log.read_from(self._log_position)
        self._steps += sum(isinstance(e, Scheduled) and e.batch is not None for e in events)
        return self._steps

    async def run(self, calls: list[Call]) -> None:
        """Send or abort each call at its step, and wait for all the replies."""
        moments = [(call.request.arrive_step, False, call) for call in calls]
        moments += [
            (at, True, call) for call in calls if (at := call.request.abort_step) is not None
        ]
        for step, is_abort, call in sorted(moments, key=lambda moment: moment[:2]):
            while self._step() < step and not all(task.done() for task in self._sent.values()):
                await asyncio.sleep(_POLL_SECONDS)
            self._steps = max(self._step(), step)
            if not is_abort:
                if (adapter := call.request.adapter) and not self._adapters.is_ready(adapter):
                    await self._load(adapter)
                call.announce(self._adapters.load_number(adapter))
                self._sent[call] = asyncio.create_task(self._send(call))
            elif call.abort():
                self._sent.pop(call).cancel()
        await asyncio.gather(*self._sent.values())
        # The server gives no signal when it notices a closed connection, so wait a moment.
        if len(self._sent) < len(calls):
            await asyncio.sleep(_SECONDS_TO_SETTLE)


def run_requests(
    server: Server, calls: list[Call], client: Client, adapters: Adapters, with_logprobs: bool
) -> bool:
    """Send the calls to the server, and wait for the replies. Raise ServerError if it fails.

    The result is always True, meaning that the engine did not stall, to match `steps.run_requests`.
    """

    async def converse() -> None:
        address, no_timeout = f"http://{HOST}:{server.port}", aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(address, timeout=no_timeout) as session:
            await _Conversation(session, client, adapters, with_logprobs).run(calls)

    try:
        asyncio.run(converse())
    except aiohttp.ClientError as error:
        raise ServerError(f"the connection to the server failed: {error}") from error
    return True
