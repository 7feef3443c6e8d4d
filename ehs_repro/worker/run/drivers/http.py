"""Sends a case's requests to `vllm serve`, as completions and chat completions.

A server's steps cannot be scripted. So a request arrives, or its client disconnects, once that
many batches have been scheduled, or sooner if nothing else is under way.
"""

import asyncio
import base64
import io
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import torch

from ....formats.events import Scheduled
from ...compat.requests import MOST_LOGPROBS, sampling_options
from ...compat.server import HOST, MODEL_NAME, Server
from ...errors import ServerError
from ...models.tokenizer import text_of
from ...process import event_log
from .client import Client
from .expected_outputs import Call, Ticket

_STREAM = "text/event-stream"
_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1


def _encoded(embeddings: torch.Tensor) -> str:
    torch.save(embeddings, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def _body(call: Call, with_logprobs: bool) -> dict[str, Any]:
    request = call.request
    body = sampling_options(request.n, call.most_tokens, call.stop) | {
        "model": MODEL_NAME,
        "request_id": call.name,
        "stream": request.stream,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "kv_transfer_params": call.transfer_params or None,
    }
    if request.chat:
        return body | {"messages": [{"role": "user", "content": text_of(call.tickets[0].prompt)}]}
    body["logprobs"] = MOST_LOGPROBS if with_logprobs else None
    if request.prompt_embeds:
        return body | {"prompt_embeds": [_encoded(each["prompt_embeds"]) for each in call.inputs]}
    return body | {"prompt": [each["prompt_token_ids"] for each in call.inputs]}


def _logprobs(choice: dict[str, Any]) -> list[dict[int, float]]:
    return [
        {int(token.removeprefix("token_id:")): value for token, value in likeliest.items()}
        for likeliest in (choice.get("logprobs") or {}).get("top_logprobs", ())
    ]


def _take(choice: dict[str, Any], call: Call) -> Ticket:
    ticket = call.tickets[choice["index"]]
    finished = choice.get("finish_reason") is not None
    ticket.answer(choice.get("token_ids") or [], _logprobs(choice), finished)
    if call.stop and choice.get("stop_reason") == call.stop:
        ticket.reach("stop-string")
    return ticket


async def _replies(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    if response.content_type != _STREAM:
        yield await response.json()
        return
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


class _Conversation:
    def __init__(self, session: aiohttp.ClientSession, client: Client, with_logprobs: bool) -> None:
        self._session, self._client, self._with_logprobs = session, client, with_logprobs
        self._sent: dict[Call, asyncio.Task[None]] = {}
        self._steps = self._log_position = 0

    async def _send(self, call: Call) -> None:
        request = call.request
        told: list[dict[str, Any]] = []
        path = "/v1/chat/completions" if request.chat else "/v1/completions"
        headers = {} if request.rank is None else {"X-data-parallel-rank": str(request.rank)}
        body = _body(call, self._with_logprobs)
        answered: set[Ticket] = set()
        async with self._session.post(path, json=body, headers=headers) as response:
            for ticket in call.tickets if response.content_type == _STREAM else ():
                ticket.reach("streamed")
            async for reply in _replies(response):
                if "choices" not in reply:
                    raise ServerError(f"the server answered {reply.get('error', reply)}")
                answered.update(_take(choice, call) for choice in reply["choices"])
                parts = (reply, *reply["choices"])
                told += filter(None, (part.get("kv_transfer_params") for part in parts))
        for ticket in answered if len({each.index for each in answered}) > 1 else ():
            ticket.reach("several-prompts")
        self._client.receive(call, told)

    def _step(self) -> int:
        events, self._log_position = event_log.read_from(self._log_position)
        self._steps += sum(isinstance(e, Scheduled) and e.batch is not None for e in events)
        return self._steps

    async def hold(self, calls: list[Call]) -> None:
        moments = [(call.request.arrive_step, False, call) for call in calls]
        moments += [
            (at, True, call) for call in calls if (at := call.request.abort_step) is not None
        ]
        for step, is_abort, call in sorted(moments, key=lambda moment: moment[:2]):
            while self._step() < step and not all(task.done() for task in self._sent.values()):
                await asyncio.sleep(_POLL_SECONDS)
            self._steps = max(self._step(), step)
            if not is_abort:
                call.announce()
                self._sent[call] = asyncio.create_task(self._send(call))
            elif call.give_up():
                self._sent.pop(call).cancel()
        await asyncio.gather(*self._sent.values())
        if len(self._sent) < len(calls):  # Nothing tells when the server has noticed.
            await asyncio.sleep(_SECONDS_TO_SETTLE)


def play(server: Server, calls: list[Call], client: Client, with_logprobs: bool) -> bool:
    async def converse() -> None:
        address, for_ever = f"http://{HOST}:{server.port}", aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(address, timeout=for_ever) as session:
            await _Conversation(session, client, with_logprobs).hold(calls)

    try:
        asyncio.run(converse())
    except aiohttp.ClientError as error:
        raise ServerError(f"the connection broke: {error}") from error
    return True
