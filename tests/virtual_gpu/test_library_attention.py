"""FlashInfer's attention kernels and FlashAttention 4, compared with a plain masked softmax."""

import itertools
import math

import flashinfer
import pytest
import torch
from kernel_fixtures import ROUNDING, int32s, noise, on_the_device, run  # noqa: F401
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.flashinfer import _make_xqa_draft_block_mask
from vllm.vllm_flash_attn import flash_attn_varlen_func

from ehs_repro.virtual_gpu.errors import IllegalAddressError, NoStandInError

FP8 = torch.float8_e4m3fn
HEADS, BLOCK, SCALE, UNWRITTEN = 4, 32, 0.125, 7.0


class Batch:
    """Two sequences in a paged cache, then a padding sequence and a padding row."""

    def __init__(self, queries=(3, 3), size=64, kv_heads=2, dtype=torch.bfloat16):
        self.queries, self.keys = queries, (40, 9)
        self.q = noise(sum(queries) + 1, HEADS, size).to(dtype)
        self.k, self.v = noise(2, 4, BLOCK, kv_heads, size).to(dtype)
        self.table = int32s((3, 1, 0, 0), (2, 0, 0, 0), (0, 0, 0, 0))
        self.lengths = int32s(*self.keys, 0)
        self.starts = int32s(0, *itertools.accumulate((*queries, 0)))
        self.out = torch.full(self.q.shape, UNWRITTEN, dtype=torch.bfloat16)
        self.heads_first = self.k.transpose(1, 2), self.v.transpose(1, 2)
        self.paged = (self.q, self.heads_first, noise(1), self.table, self.lengths)

    def rows_of(self, cache, index):
        return cache.float()[self.table[index].long()].flatten(0, 1)[: self.keys[index]]

    def expected(self, sees, sinks=None, cap=None, scale=SCALE):
        """Return the output and the natural log-sum-exp, masked by `sees(query, key)`."""
        outs, sums = [], []
        for index, q in enumerate(self.q[:-1].float().split(self.queries)):
            k, v = (self.rows_of(cache, index) for cache in (self.k, self.v))
            k, v = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->qhk", q, k) * scale
            scores = cap * (scores / cap).tanh() if cap else scores
            positions = torch.arange(len(k))
            visible = sees(positions[-len(q) :, None, None], positions)
            weights = scores.exp() * visible
            total = weights.sum(-1) + (0 if sinks is None else sinks.exp())
            outs.append(torch.einsum("qhk,khd->qhd", weights, v) / total[..., None])
            sums.append(total.log())
        return torch.cat(outs), torch.cat(sums)

    def check(self, expected):
        assert_close(self.out[:-1], expected)
        assert (self.out[-1] == UNWRITTEN).all()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected, **ROUNDING)


def causal(query, key):
    return key <= query


def windowed(query, key):
    return (key <= query) & (key >= query - 4)


def everything(query, key):
    return key >= 0


def trtllm_prefill(batch, longest_key=40, out_scale=1.0, **options):
    return flashinfer.prefill.trtllm_batch_context_with_kv_cache(
        *(*batch.paged, 5, longest_key, SCALE, out_scale, 3, batch.starts, batch.starts),
        out=batch.out,
        **options,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_trtllm_prefill_with_a_window_sinks_and_an_output_scale(run, dtype):
    batch, sinks = Batch((5, 2), dtype=dtype), torch.randn(HEADS)
    run(lambda: trtllm_prefill(batch, out_scale=0.5, window_left=4, sinks=sinks), batch.lengths)
    batch.check(batch.expected(windowed, sinks)[0] / 2)


def test_trtllm_drops_a_window_that_covers_the_stated_longest_sequence():
    batch = Batch()
    _, lse = trtllm_prefill(batch, longest_key=5, window_left=4, return_lse=True)
    out, natural = batch.expected(causal)
    batch.check(out)
    assert_close(lse[:-1], natural / math.log(2))


def test_trtllm_prefill_with_bounds_for_each_token(run):
    batch, positions = Batch(), int32s(37, 38, 39, 6, 7, 8, 0)
    bounds = {
        "variable_window_token_starts": positions - 2,
        "variable_window_token_ends": positions + 1,
    }
    run(lambda: trtllm_prefill(batch, **bounds), *bounds.values())
    batch.check(batch.expected(lambda query, key: (key >= query - 2) & (key <= query + 1))[0])


@pytest.mark.parametrize("queries", [(1, 1), (3, 3), (1, 3)])
def test_trtllm_decode_leaves_padding_unwritten(run, queries):
    batch, decode = Batch(queries), flashinfer.decode.trtllm_batch_decode_with_kv_cache
    lengths = {"q_len_per_req": queries[0]}
    if queries[0] != queries[1]:
        lengths = {"q_len_per_req": None, "max_q_len": 3, "cum_seq_lens_q": batch.starts}
    run(lambda: decode(*batch.paged, 40, SCALE, out=batch.out, **lengths), batch.table)
    batch.check(batch.expected(causal)[0])


def test_trtllm_rejects_a_block_outside_the_cache_and_an_unimplemented_argument():
    batch = Batch()
    with pytest.raises(NoStandInError, match="skip_softmax"):
        trtllm_prefill(batch, skip_softmax_threshold_scale_factor=0.1)
    batch.table[0, 1] = 4
    with pytest.raises(IllegalAddressError):
        trtllm_prefill(batch)


@pytest.mark.parametrize("sees", [causal, everything])
def test_xqa_applies_vllms_draft_mask(run, sees):
    batch, decode = Batch(), flashinfer.decode.xqa_batch_decode_with_kv_cache
    mask = _make_xqa_draft_block_mask(3, sees is causal, batch.q.device).repeat(2, 1, 1)
    options = {"out": batch.out, "kv_layout": "HND", "q_len_per_req": 3, "mask": mask}
    run(lambda: decode(*batch.paged, 40, SCALE, **options), batch.q)
    batch.check(batch.expected(sees)[0])


def test_the_prefill_wrapper_caps_scores(run):
    batch, wrapper = Batch(), flashinfer.BatchPrefillWithPagedKVCacheWrapper(noise(1))
    layout = (batch.starts[:3].cpu(), int32s(0, 2, 3).cpu(), int32s(3, 1, 2), int32s(8, 9).cpu())
    wrapper.plan(*layout, HEADS, 2, 64, BLOCK, causal=False, sm_scale=SCALE, logits_soft_cap=1.0)
    run(lambda: wrapper.run(batch.q, (batch.k, batch.v), v_scale=2.0, out=batch.out), batch.q)
    batch.check(batch.expected(everything, cap=1.0)[0] * 2)


def test_the_decode_wrapper_plans_into_the_graphs_buffers(run):
    batch, buffers = Batch((1, 1)), (int32s(0, 0, 0), int32s(0, 0, 0, 0), int32s(0, 0))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(noise(1), "HND", True, True, *buffers)
    layout = (int32s(0, 2, 3).cpu(), int32s(3, 1, 2), int32s(8, 9).cpu())
    wrapper.plan(*layout, HEADS, 2, 64, BLOCK, sm_scale=SCALE, window_left=4)
    run(lambda: wrapper.run(batch.q, batch.heads_first, out=batch.out), *buffers)
    batch.check(batch.expected(windowed)[0])


def mla_batch(queries):
    batch = Batch(queries, size=576, kv_heads=1)
    batch.v, batch.out = batch.k[..., :512], batch.out[..., :512].contiguous()
    return batch


def mla_decode(batch, query, table, lengths, **options):
    return flashinfer.decode.trtllm_batch_decode_with_kv_cache_mla(
        *(query, batch.heads_first[0], noise(1), 128, 512, 64, table, lengths, 40),
        bmm1_scale=0.04,
        **options,
    )


def test_mla_decode_with_uniform_and_ragged_queries(run):
    batch = mla_batch((3, 3))
    expected, _ = batch.expected(causal, scale=0.04)
    uniform = (batch.q[:-1].unflatten(0, (2, 3)), batch.table[:2], batch.lengths[:2])
    assert_close(run(lambda: mla_decode(batch, *uniform), batch.lengths).flatten(0, 1), expected)
    ragged = {"cum_seq_lens_q": batch.starts, "max_q_len": 3, "out": batch.out}
    run(lambda: mla_decode(batch, batch.q, batch.table, batch.lengths, **ragged), batch.starts)
    batch.check(expected)


def even_and_early(query, key):
    return (key == 0) | (key == 2)


SLOTS_OF_EVEN_AND_EARLY = ((3 * BLOCK, 3 * BLOCK + 2, 5, -1), (2 * BLOCK, 2 * BLOCK + 2, -1, -1))


def test_sparse_mla_decode_reads_only_the_selected_slots(run):
    batch, slots = mla_batch((1, 1)), int32s(*SLOTS_OF_EVEN_AND_EARLY)
    given = (batch.q[:-1, None], slots[:, None], int32s(2, 2))
    out = run(lambda: mla_decode(batch, *given, sparse_mla_top_k=4), slots)
    assert_close(out[:, 0], batch.expected(even_and_early, scale=0.04)[0])


def test_ragged_mla_prefill(run):
    batch, attend = Batch(), flashinfer.prefill.trtllm_ragged_attention_deepseek
    k, v = (torch.cat([batch.rows_of(x, i) for i in (0, 1)]).bfloat16() for x in (batch.k, batch.v))
    sizes = (
        noise(1),
        batch.lengths,
        3,
        40,
        SCALE,
        1.0,
        1.0,
        2,
        -1,
        batch.starts,
        int32s(0, 40, 49),
    )
    _, lse = run(lambda: attend(batch.q, k, v, *sizes, False, False, True, out=batch.out), k)
    out, natural = batch.expected(everything)
    batch.check(out)
    assert_close(lse[:-1], natural / math.log(2))


def flash_attention4(batch, **options):
    return flash_attn_varlen_func(
        *(batch.q, batch.k, batch.v, 3, batch.starts, 40),
        seqused_k=batch.lengths,
        block_table=batch.table,
        softmax_scale=SCALE,
        out=batch.out,
        fa_version=4,
        **options,
    )


def test_flash_attention4_with_a_window_sinks_and_a_cap(run):
    batch, sinks = Batch(), torch.randn(HEADS)
    options = {"causal": True, "window_size": (4, 0), "s_aux": sinks, "softcap": 2.0}
    _, lse = run(lambda: flash_attention4(batch, return_softmax_lse=True, **options), batch.lengths)
    out, natural = batch.expected(windowed, sinks, cap=2.0)
    batch.check(out)
    assert_close(lse.T[:-1], natural)


def test_flash_attention4_descales_fp8(run):
    batch, half = Batch(dtype=FP8), torch.full((3, 2), 0.5)
    run(lambda: flash_attention4(batch, q_descale=half, k_descale=half, v_descale=half), half)
    batch.check(batch.expected(everything, scale=SCALE / 4)[0] / 2)


def test_flash_attention4_runs_vllms_own_mask_functions(run):
    batch, ranges = Batch(), int32s(*[(37, 39)] * 3, *[(-1, -1)] * 4)
    images = flash_attn._make_mm_prefix_mask_mod(sliding_window_left=5)
    run(
        lambda: flash_attention4(batch, mask_mod=images, aux_tensors=[ranges, batch.starts]), ranges
    )
    batch.check(batch.expected(lambda query, key: windowed(query, key) | (key >= 37))[0])
    prefix_and_window = [int32s(2, 2, 0), int32s(5)]
    flash_attention4(
        batch, mask_mod=flash_attn._make_rswa_mask_mod(), aux_tensors=prefix_and_window
    )
    batch.check(batch.expected(lambda query, key: windowed(query, key) | (key < 2))[0])


def test_flash_attention4_gathers_sparse_mla_keys(run):
    batch, slots = mla_batch((1, 1)), int32s(*SLOTS_OF_EVEN_AND_EARLY)
    q, rows = batch.q[:-1], batch.k.flatten(0, 1)
    given = (q[..., 512:], rows[..., 512:], rows[..., :512], 1, batch.starts[:3], len(rows))
    options = {
        "cu_seqlens_k": int32s(0, 0, 0),
        "seqused_k": int32s(len(rows), len(rows)),
        "q_v": q[..., :512],
        "gather_kv_indices": slots,
        "gather_kv_valid_length": int32s(2, 2),
    }
    out = run(
        lambda: flash_attn_varlen_func(*given, softmax_scale=0.04, fa_version=4, **options), slots
    )
    assert_close(out, batch.expected(even_and_early, scale=0.04)[0])
