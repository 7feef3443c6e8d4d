"""Checks that requests share cached blocks if, and only if, their inputs are equal.

Whether two requests may share a block is decided from what the client sent, and never from vLLM's
block hashes. docs/requests.md lists the inputs that count.
"""

from collections import defaultdict
from typing import NamedTuple

from ...cases import Case
from ...cases.requests import image_seeds
from ...formats.events import SchedulerBuilt
from ...results import Detail, counted
from .records import Holder, RequestRecord, Run


class Difference(NamedTuple):
    """The first position from which two requests must not share cached state, and the reason."""

    position: int
    detail: Detail
    text: str


def _images_of(record: RequestRecord) -> set[tuple[int, int]]:
    """Return the first position and the seed of each image in a request's prompt."""
    starts = record.spec.image_starts if record.spec.image else []
    seeds = image_seeds(record.prompt, len(starts), record.spec.image_number)
    return set(zip(starts, seeds, strict=False))


def _embedded_positions(record: RequestRecord) -> set[int]:
    every = range(len(record.prompt)) if record.spec.prompt_embeds else ()
    return set(every).difference(record.spec.id_positions)


def _ids_seen_by_vllm(record: RequestRecord, count: int) -> list[int]:
    """Return the first `count` token ids of a prompt, with 0 at each embedded position."""
    embedded = _embedded_positions(record)
    return [0 if at in embedded else token for at, token in enumerate(record.prompt[:count])]


def _token_difference(first: RequestRecord, second: RequestRecord) -> Difference | None:
    pairs = enumerate(zip(first.prompt, second.prompt, strict=False))
    if (at := next((at for at, (one, other) in pairs if one != other), None)) is None:
        return None
    are_embedded = [at in _embedded_positions(each) for each in (first, second)]
    if all(are_embedded):
        return Difference(at, "embeddings", f"their embeddings differ at position {at}")
    if any(are_embedded):
        text = f"position {at} is an embedding in one of them, and a token id in the other"
        return Difference(at, "embedding-mask", text)
    return Difference(at, "tokens", f"their tokens differ at position {at}")


def first_difference(first: RequestRecord, second: RequestRecord) -> Difference | None:
    """Return where the two prompts' hidden states start to differ, or must be kept apart.

    Return None if that is nowhere within the shorter prompt.
    """
    one, other = first.spec.adapter, second.spec.adapter
    if first.spec.cache_salt != second.spec.cache_salt:
        return Difference(0, "cache-salt", "they have different cache salts")
    if (one and one.name) != (other and other.name):
        return Difference(0, "adapter", "they do not use the same LoRA adapter")
    if one and other and one.weights != other.weights:
        is_same_folder = (one.folder or one.name) == (other.folder or other.name)
        text = f"the LoRA adapter {one.name!r} was loaded again with other weights in between"
        return Difference(0, "adapter-weights" if is_same_folder else "adapter-folder", text)
    in_tokens = _token_difference(first, second)
    starts = [start for start, _ in _images_of(first) ^ _images_of(second)]
    if starts and not (in_tokens and in_tokens.position < min(starts)):
        # An image starts with a marker token, whose state does not depend on the pixels.
        return Difference(min(starts) + 1, "image", "their images differ")
    return in_tokens


def _are_sent_alike(first: RequestRecord, second: RequestRecord) -> bool:
    """Return True if vLLM cannot tell the requests' equal inputs apart by the way they were sent.

    Otherwise it may share their blocks, but need not. An example is the same prompt as token ids
    and as embeddings.
    """
    keys = ("adapter", "prompt_embeds", "id_positions", "zero_ids")
    are_equal = all(getattr(first.spec, key) == getattr(second.spec, key) for key in keys)
    return are_equal and first.adapter_load == second.adapter_load


class PrefixCacheJudge:
    """Follows one scheduler's admissions, and reports false and missed prefix cache hits."""

    def __init__(self, case: Case, run: Run, scheduler: SchedulerBuilt) -> None:
        self._run, self._scheduler = run, scheduler
        # With a drafter, vLLM may recompute the last block of a hit, so two blocks must be equal.
        block_size = max(group.block_size for group in scheduler.groups)
        self._test_length = block_size * (2 if scheduler.draft_tokens else 1)
        """The number of equal tokens after which two requests must share a block."""
        reads_ahead = case.drafts and case.drafts.reads_next_token
        self._lookahead = scheduler.prefill_lookahead if reads_ahead else 0
        self._computed: dict[RequestRecord, int] = {}
        """For each request that was admitted, the most positions that it has had cached."""
        self._by_first_token: dict[int, list[RequestRecord]] = defaultdict(list)
        self._by_first_id: dict[int, list[RequestRecord]] = defaultdict(list)
        """The admitted requests by their first token id as vLLM sees it, which is 0 if embedded."""
        self._first_blocks: dict[RequestRecord, list[int]] = {}
        """For each admitted request, the blocks that hold its first `_test_length` tokens."""
        self._owners: dict[int, RequestRecord] = {}
        """For each block, the request to which it was last allocated, to be filled."""
        self._misled: set[RequestRecord] = set()
        """The requests with a false hit, whose blocks are therefore right for no later request."""
        self._blocks_seen: dict[RequestRecord, list[list[int]]] = {}

    def after_schedule(self, holders: list[Holder]) -> None:
        """Check the requests that this step admits for the first time."""
        if not self._scheduler.has_prefix_cache:
            return
        admitted = [h for h in holders if h.record not in self._computed and h.end > h.start]
        for holder in holders:
            self._note_new_blocks(holder)
        for holder in admitted:
            self._check_isolation(holder, holders)
            self._check_sharing(holder)
        for holder in admitted:
            record = holder.record
            self._by_first_token[record.prompt[0]].append(record)
            self._by_first_id[_ids_seen_by_vllm(record, 1)[0]].append(record)
        for holder in holders:
            if holder.end > holder.start:
                known = self._computed.get(holder.record, 0)
                self._computed[holder.record] = max(known, holder.end)

    def _note_new_blocks(self, holder: Holder) -> None:
        record = holder.record
        if self._blocks_seen.get(record) is not record.blocks:
            self._blocks_seen[record] = record.blocks
            for group, blocks in zip(self._scheduler.groups, record.blocks, strict=False):
                own = blocks[holder.start // group.block_size :]
                self._owners.update((block, record) for block in own if block)
        if self._computed.get(record, 0) < self._test_length <= holder.end:
            self._first_blocks[record] = [
                block
                for group, blocks in zip(self._scheduler.groups, record.blocks, strict=False)
                for block in blocks[: self._test_length // group.block_size]
            ]

    def _usable_length(self, record: RequestRecord, source: RequestRecord, computed: int) -> int:
        """Return how many of the `computed` positions of `source` are right for `record` too.

        A drafter such as EAGLE caches each position together with the next token, so the last
        position before a differing token is not.
        """
        # vLLM hashes embeddings and token ids differently, so neither explains the other's hit.
        if source in self._misled or source.spec.prompt_embeds != record.spec.prompt_embeds:
            return 0
        if not (difference := first_difference(record, source)):
            return computed
        return min(computed, difference.position - self._lookahead)

    def _check_isolation(self, holder: Holder, holders: list[Holder]) -> None:
        """Report a prefix cache hit that is longer than any request with equal inputs explains."""
        record, hit = holder.record, holder.start
        if not hit:
            return
        if record.spec.skip_reading_prefix_cache:
            usable = 0
        else:
            sources = {
                each: self._computed[each] for each in self._by_first_token[record.prompt[0]]
            }
            # vLLM caches a block when it schedules it, so a request of the same step counts too.
            sources |= {h.record: h.end for h in holders if h.start < min(hit, h.end)}
            usable = max(
                (self._usable_length(record, *each) for each in sources.items()), default=0
            )
        if hit <= usable or not (owner := self._owner_at(record, max(usable, 0), hit)):
            return
        difference = first_difference(record, owner)
        if record.spec.skip_reading_prefix_cache:
            difference = Difference(0, "skipped-cache", "it set skip_reading_prefix_cache")
        elif not difference or difference.position - self._lookahead >= hit:
            return
        elif difference.position >= hit:
            text = f"{difference.text}, which the drafter's cache of position {hit - 1} depends on"
            difference = Difference(difference.position, "next-token", text)
        text = (
            f"its prefix cache hit of {counted(hit, 'token')} uses blocks that request "
            f"{owner.index} computed, although {difference.text}"
        )
        self._misled.add(record)
        self._run.report(record, "false-prefix-hit", text, detail=difference.detail)

    def _owner_at(self, record: RequestRecord, start: int, end: int) -> RequestRecord | None:
        """Return the first other request that filled a block for these positions of `record`."""
        for group, blocks in zip(self._scheduler.groups, record.blocks, strict=False):
            for block in blocks[start // group.block_size : end // group.block_size]:
                if (owner := self._owners.get(block, record)) is not record:
                    return owner
        return None

    def _check_sharing(self, holder: Holder) -> None:
        """Report a request that has no hit at all, although an equal request's blocks are cached.

        This also notes the condition "isolated-prefix". Recurrent states and sliding windows are
        only cached at some positions, so a miss proves nothing for them.
        """
        record, scheduler, length = holder.record, self._scheduler, self._test_length
        if holder.start >= length or len(record.prompt) <= length:
            return
        ids = _ids_seen_by_vllm(record, length)
        for source in self._by_first_id[ids[0]]:
            if not self._is_cached(source) or _ids_seen_by_vllm(source, length) != ids:
                continue
            difference = first_difference(record, source)
            if record.spec.skip_reading_prefix_cache or (
                difference and difference.position < length
            ):
                self._run.reach("isolated-prefix", record)
            elif (
                not (holder.start or record.spec.prompt_logprobs or scheduler.widest_window)
                and not any(group.is_recurrent for group in scheduler.groups)
                and _are_sent_alike(record, source)
                and self._usable_length(record, source, length) == length
            ):
                text = (
                    f"it has no prefix cache hit, although request {source.index} has the same "
                    f"inputs for the first {length} tokens, and its blocks are still cached"
                )
                return self._run.report(record, "missed-prefix-hit", text)

    def _is_cached(self, source: RequestRecord) -> bool:
        """Return True if `source` computed its first blocks, and they have not been reallocated."""
        if min(self._computed[source], len(source.prompt) - 1) < self._test_length:
            return False
        return all(self._owners.get(block) is source for block in self._first_blocks[source])
