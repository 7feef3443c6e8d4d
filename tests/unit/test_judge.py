"""The judge that turns a run's events and saved files into a verdict, on synthetic input."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.cases import Case
from ehs_repro.formats import events
from ehs_repro.formats.protocol import Job
from ehs_repro.worker.judge.records import Files, ReadAttempt, Saved
from ehs_repro.worker.judge.verdict import judge
from ehs_repro.worker.models import stamps
from ehs_repro.worker.references.factory import model_for

COMPLETE_READ = ReadAttempt("granted", "whole")


class FakeRun:
    """The events and files of a correct run, for a test to damage.

    The run has two prompts of 20 tokens, each computed in its own step.
    """

    def __init__(self, second=None, **fields):
        self.case = Case(requests=[{"prompt_len": 20}, second or {"prompt_len": 20}], **fields)
        self.model = model_for(self.case)
        self.prompts = self.model.prompts(self.case.requests, 0)
        self.tensors = [self.correct_tensors(prompt) for prompt in self.prompts]
        self.attempts = [{"first": COMPLETE_READ, "last": COMPLETE_READ} for _ in self.prompts]
        self.extra_files = []
        group = events.CacheGroup(block_size=16, holds_states=True)
        self.events = [
            events.SchedulerBuilt(groups=[group], block_size=16, num_blocks=5, max_model_len=128),
            events.RunnerBuilt(runner="v2", table_columns=[8], cache_shape=(5, 16)),
            *self.step(0, [1, 2]),
            *self.step(1, [3, 4]),
        ]

    def correct_tensors(self, tokens):
        states = self.model.states(tokens, sorted(self.case.layers))
        return {"hidden_states": states, "token_ids": torch.tensor(tokens)}

    def step(self, index, blocks):
        name, prompt = f"r{index}", self.prompts[index]
        span = events.Span(request=f"{name}-a1", start=0, end=20, tokens=20, blocks=[blocks])
        slots = [*range(16 * blocks[0], 16 * blocks[0] + 20)]
        stored = {"stored": dict.fromkeys(slots, 1), "sources": dict.fromkeys(slots, "write.py:1")}
        return [
            events.Added(request=name, index=index, prompt=prompt),
            events.Scheduled(batch=index, spans=[span]),
            events.CacheWritten(batch=index, slots=slots, **stored),
            events.Answered(
                request=name, tokens=self.model.generate(prompt, 1), finish_reason="length"
            ),
            events.Stepped(),
        ]

    @property
    def states(self):
        """The saved hidden states of the second request."""
        return self.tensors[1]["hidden_states"]

    def change_last(self, kind, **fields):
        """Change fields of the last event of this type."""
        at = max(at for at, event in enumerate(self.events) if isinstance(event, kind))
        self.events[at] = self.events[at].model_copy(update=fields)

    def raises(self, owner, **fields):
        """Add an exception that is blamed on `owner`, and return this run."""
        self.events.append(
            events.Raised(owner=owner, error="OSError", text="oops", source="x.py:3", **fields)
        )
        return self

    def result(self, **job):
        saved = {
            f"r{at}": Saved("file", each, **self.attempts[at])
            for at, each in enumerate(self.tensors)
        }
        job = Job(name="scene", case=self.case, directory="", **job)
        return judge(job, self.model, self.events, Files(saved, self.extra_files)).result

    def kinds(self):
        """Assert that the run fails, and return the kinds of its findings."""
        result = self.result()
        assert result.verdict == "fail", result.reason
        assert result.max_abs_diff != 0
        return [finding.kind for finding in result.findings]


def test_correct_run_passes_and_judging_is_repeatable():
    run = FakeRun()
    assert run.result() == run.result()
    assert (run.result().verdict, run.result().max_abs_diff) == ("pass", 0)


def test_order_of_worker_events_does_not_matter():
    run = FakeRun()
    run.change_last(events.CacheWritten, stored=dict.fromkeys(range(48, 68), 2))
    in_order = run.result()
    run.events.sort(key=lambda event: isinstance(event, events.CacheWritten))
    assert (run.result(), in_order.findings[0].cause) == (in_order, "double-write")


@given(st.integers(0, 19), st.integers(0, 2), st.integers(0, 255), st.integers(0, 15))
def test_any_flipped_bit_is_detected(row, column, element, bit):
    run = FakeRun()
    run.states.view(torch.int16)[row, column, element] ^= 1 << bit if bit < 15 else -(1 << 15)
    assert run.result().requests[1].mismatch_rows == [row]


@given(st.sampled_from([2, 4, 8, 32]), st.data())
def test_copying_one_part_of_a_vector_over_another_is_detected(count, data):
    run = FakeRun()
    to, source = data.draw(st.permutations(range(count)))[:2]
    parts = run.states.chunk(count, dim=2)
    parts[to].copy_(parts[source])
    assert run.result().requests[1].mismatch_rows == [*range(20)]


@pytest.mark.parametrize("narrow", [torch.float16, torch.float8_e5m2, torch.int8, torch.int64])
def test_round_trip_through_another_dtype_is_detected_in_every_row(narrow):
    run = FakeRun()
    run.states.copy_(run.states.to(narrow).to(torch.bfloat16))
    assert run.result().requests[1].mismatch_rows == [*range(20)]


@given(st.integers(1, 999), st.integers(0, 32767), st.integers(0, 24), st.integers(0, 2**21 - 1))
def test_stamped_row_decodes_to_its_token_position_layer_and_context(
    token, position, layer, context
):
    (row,) = stamps.stamped_rows(*torch.tensor([[token], [position], [context], [layer]]))
    assert stamps.read_stamp(row[0]) == (token, position, layer, context)


def test_block_computed_after_another_prefix_is_detected():
    run = FakeRun({"prompt_len": 20, "repeats": {"request": 0, "start": 16, "tokens": 4}})
    run.states[16:] = run.tensors[0]["hidden_states"][16:]
    assert run.kinds() == ["wrong-context"]
    assert (
        "rows 16-19: the saved hidden states are for the right tokens, but were computed after "
        "the prefix of request 0" in run.result().reason
    )


@pytest.mark.parametrize(
    ("key", "change", "kind"),
    [
        ("hidden_states", torch.Tensor.float, "wrong-format"),
        ("token_ids", torch.Tensor.int, "wrong-format"),
        ("token_ids", torch.Tensor.half, "wrong-format"),
        ("token_ids", lambda ids: ids[None], "wrong-shape"),
        ("token_ids", lambda ids: ids.flip(0), "wrong-token-ids"),
        ("hidden_states", lambda states: states.flatten(1), "wrong-shape"),
        ("hidden_states", lambda states: states[:, :2], "wrong-shape"),
        ("hidden_states", lambda states: states[:16], "missing-rows"),
        ("hidden_states", lambda states: states.flip(1), "other-layer"),
        ("hidden_states", torch.zeros_like, "zeros"),
    ],
)
def test_wrong_dtype_shape_or_content_gives_the_matching_finding(key, change, kind):
    run = FakeRun()
    run.tensors[1][key] = change(run.tensors[1][key])
    assert run.kinds() == [kind]


def test_extra_keys_missing_keys_and_stray_files_fail():
    run = FakeRun()
    run.tensors[0]["scratch"] = torch.ones(1)
    del run.tensors[1]["token_ids"]
    run.extra_files = ["copy.safetensors"]
    assert run.kinds() == ["wrong-format", "wrong-format", "stray-file"]


@pytest.mark.parametrize(
    ("first", "last", "kind"),
    [
        (ReadAttempt("granted", None), COMPLETE_READ, "unfinished-file"),
        (ReadAttempt("granted", "half"), COMPLETE_READ, "unfinished-file"),
        (ReadAttempt("none", None), ReadAttempt("none", "whole"), "unfinished-file"),
        (ReadAttempt("missing", "whole"), COMPLETE_READ, "missing-lock"),
        (COMPLETE_READ, ReadAttempt("missing", "whole"), "missing-lock"),
        (None, ReadAttempt("held", None), "lock-held"),
    ],
)
def test_correct_file_fails_if_a_client_could_not_have_read_it(first, last, kind):
    run = FakeRun()
    run.attempts[1] = {"first": first, "last": last}
    assert run.kinds() == [kind]


def test_aborted_request_may_save_nothing_or_a_prefix_but_no_wrong_row():
    run = FakeRun()
    run.change_last(events.Answered, tokens=[], finish_reason=None)
    run.events.append(events.Aborted(request="r1"))
    for leftover in (None, run.correct_tensors(run.prompts[1][:7])):
        run.tensors[1] = leftover
        assert run.result().verdict == "pass"
    run.states[5:] = run.tensors[0]["hidden_states"][5:7]
    assert run.kinds() == ["leftover"]


def test_needed_condition_that_did_not_occur_is_an_error():
    result = FakeRun(needs=["preemption"]).result()
    assert (result.verdict, "needs preemption" in result.reason) == ("error", True)


@pytest.mark.parametrize(
    ("owner", "verdict", "reason"),
    [
        ("vllm", "fail", "OSError: oops (at x.py:3)"),
        ("patch", "error", "A fault in a patch"),
        ("harness", "error", "A fault in the harness"),
        ("virtual-gpu", "error", "A limit of the virtual GPU"),
        ("machine", "error", "A limit of this machine"),
        ("bad-input", "error", "oops"),
    ],
)
def test_only_vllms_own_exception_is_a_failure(owner, verdict, reason):
    result = FakeRun().raises(owner).result()
    assert (result.verdict, result.bad_input) == (verdict, owner == "bad-input")
    assert result.reason.startswith(reason)


def test_vllm_exception_after_a_machine_error_is_not_blamed_on_vllm():
    assert FakeRun().raises("machine").raises("vllm").result().verdict == "error"


@pytest.mark.parametrize(
    "kind", [events.SchedulerBuilt, events.RunnerBuilt, events.Scheduled, events.CacheWritten]
)
def test_correct_files_do_not_pass_if_an_observer_saw_nothing(kind):
    run = FakeRun()
    run.events = [event for event in run.events if not isinstance(event, kind)]
    assert run.result().cause == "no-evidence"


@pytest.mark.parametrize(
    ("option", "condition"),
    [
        ({"stream": True}, "streamed"),
        ({"stop": True, "max_tokens": 2}, "stop-string"),
        ({"prompt_embeds": True}, "prompt-embeds"),
    ],
)
def test_condition_counts_only_when_observed_not_when_requested(option, condition):
    run = FakeRun({"prompt_len": 20} | option, via="server")
    assert condition not in run.result().edges
    run.events.append(events.Reached(condition=condition, request="r1"))
    assert condition in run.result().edges


def test_refusal_does_not_discard_earlier_findings():
    run = FakeRun().raises("vllm", refusal="chunked-prefill")
    assert run.result().verdict == "skip"
    run.states.zero_()
    assert run.kinds() == ["zeros"]
