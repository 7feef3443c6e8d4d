"""Faults in vLLM's drafting. All but `drafts_not_verified` leave the generated tokens correct.

A test injects one by appending a call of its function to a copy of this file.
"""

import torch

from ehs_repro.worker.planting import around, model_class

Eagle3 = model_class("Eagle3LlamaForCausalLM")
Llama = model_class("LlamaForCausalLM")


def layer_id_off_by_one():
    @around(Llama, "set_aux_hidden_state_layers")
    def shifted(set_layers, model, layers):
        set_layers(model, (layers[0] + 1, *layers[1:]))


def columns_swapped():
    from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

    @around(EagleSpeculator, "propose")
    def swapped(propose, speculator, *args, **kwargs):
        for each in (*args, *kwargs.values()):
            if isinstance(each, list) and each and isinstance(each[0], torch.Tensor):
                each.reverse()
        return propose(speculator, *args, **kwargs)


def positions_off_by_one():
    from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

    @around(EagleSpeculator, "_prepare_decode_inputs")
    def shift_positions(prepare, speculator, *args, **kwargs):
        prepare(speculator, *args, **kwargs)
        speculator.input_buffers.positions -= 1


def _change_first_pass_slots(change):
    """Replace the slots that the drafter's first pass writes with `change(slots, batch_size)`."""
    from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

    @around(EagleSpeculator, "_prefill")
    def changed(prefill, speculator, requests, rows, metadata, slots, *args, **kwargs):
        if slots:
            slots = {name: change(each.clone(), requests) for name, each in slots.items()}
        return prefill(speculator, requests, rows, metadata, slots, *args, **kwargs)


def rejected_entry_kept():
    """Skip the first cache write of a verification step, so a rejected draft's entry stays."""

    def skip_first_row(slots, requests):
        return slots.index_fill(0, torch.tensor([0]).to(slots), -1) if len(slots) == 4 else slots

    _change_first_pass_slots(skip_first_row)


def needs_a_batch():
    """Rotate the drafter's cache slots, but only in a batch of more than one request."""
    _change_first_pass_slots(lambda slots, requests: slots.roll(1) if requests > 1 else slots)


def vocabulary_map_ignored():
    @around(Eagle3, "load_weights")
    def load_with_zeroed_map(load, model, weights):
        return load(model, ((n, w * 0 if n == "d2t" else w) for n, w in weights))


def drafts_not_verified():
    """Accept every draft token as if the target model had chosen it, which changes the output."""
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    @around(RejectionSampler, "__call__")
    def accept_every_draft(sample, sampler, logits, batch, *args, **kwargs):
        drafts = batch.input_ids[batch.logits_indices][1:, None].long()
        logits[:-1].scatter_(1, drafts, 1000.0)
        return sample(sampler, logits, batch, *args, **kwargs)
