"""Faults that show only at large sizes or after many requests.

`helpers.size_fault` injects one by appending a call of its function to a copy of this file.
"""

import itertools
import os
import threading

from ehs_repro.worker.planting import around, around_save, connector

leaked = []


def on_each_save(change):
    @around(connector(), "_submit_async_write")
    def submit(write, self, pending):
        change(self, pending)
        write(self, pending)


def long_prompt():
    """Wrap the saved request's block table around after 4,096 tokens."""

    @on_each_save
    def change(self, pending):
        first = pending.block_ids[: 4096 // self._block_size]
        pending.block_ids = [*itertools.islice(itertools.cycle(first), len(pending.block_ids))]


def many_sequences():
    """Drop every save after the 128th in one step."""

    @around(connector(), "build_connector_meta")
    def build(original, self, output):
        meta = original(self, output)
        del meta.pending_saves[128:]
        return meta


def high_block():
    @on_each_save
    def change(self, pending):
        pending.block_ids = [block & 0x7FFF for block in pending.block_ids]


def high_slot():
    @on_each_save
    def change(self, pending):
        pending.block_ids = [block % (32_768 // self._block_size) for block in pending.block_ids]


def high_token_id():
    @on_each_save
    def change(self, pending):
        pending.token_ids = pending.token_ids & 0xFFFF


def request_2000():
    count = itertools.count(1)

    @on_each_save
    def change(self, pending):
        if next(count) == 2000:
            pending.block_ids = [0] * len(pending.block_ids)


def descriptor_leak():
    on_each_save(lambda self, pending: os.open(os.devnull, os.O_RDONLY))


def tensor_leak():
    @around_save
    def save(original, tensors, path):
        leaked.append(tensors["hidden_states"])
        original(tensors, path)


def memory_leak():
    on_each_save(lambda self, pending: leaked.append(pending.filename * 3))


def attribute_lookups():
    """Leak nothing, but look up attributes by temporary strings, as NumPy and torch do."""

    @on_each_save
    def change(self, pending):
        # A name's address and the owner's type choose the cache entry, so both are varied.
        for length, owner in enumerate((self, pending, 0, 0.0, "", b"", (), [], {}, set())):
            hasattr(owner, "missing_" + "x" * 9 * length)
            hasattr(owner, "absent_" + "x" * 9 * (9 - length))


def table_leak():
    on_each_save(lambda self, pending: self._accumulated.add(pending.req_id))
    connector()._accumulated = set()


def thread_leak():
    never = threading.Event()
    on_each_save(lambda self, pending: threading.Thread(target=never.wait, daemon=True).start())


def block_leak():
    from vllm.v1.core.block_pool import BlockPool

    count = itertools.count()

    @around(BlockPool, "free_blocks")
    def free(original, pool, blocks, *args, **kwargs):
        if next(count) % 16 != 15:
            original(pool, blocks, *args, **kwargs)
