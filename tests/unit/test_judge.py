"""The judge, given events and files that are written out by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.cases import Case
from ehs_repro.formats import events as seen
from ehs_repro.formats.protocol import Job
from ehs_repro.worker.judge.records import Files, ReadAttempt, Saved
from ehs_repro.worker.judge.verdict import judge
from ehs_repro.worker.models import stamps
from ehs_repro.worker.references.factory import model_for

WHOLE = ReadAttempt("granted", "whole")


class Scene:
    """Two prompts of 20 tokens, each computed in a step of its own and saved right."""

    def __init__(self, second=None, **fields):
        self.case = Case(requests=[{"prompt_len": 20}, second or {"prompt_len": 20}], **fields)
        self.model = model_for(self.case)
        self.prompts = self.model.prompts(self.case.requests, 0)
        self.tensors = [self.right(prompt) for prompt in self.prompts]
        self.attempts = [{"first": WHOLE, "last": WHOLE} for _ in self.prompts]
        self.extra_files = []
        group = seen.CacheGroup(block_size=16, holds_states=True)
        self.events = [
            seen.SchedulerBuilt(groups=[group], block_size=16, num_blocks=5, max_model_len=128),
            seen.RunnerBuilt(runner="v2", table_columns=[8], cache_shape=(5, 16)),
            *self.step(0, [1, 2]),
            *self.step(1, [3, 4]),
        ]

    def right(self, tokens):
        states = self.model.states(tokens, sorted(self.case.layers))
        return {"hidden_states": states, "token_ids": torch.tensor(tokens)}

    def step(self, index, blocks):
        name, prompt = f"r{index}", self.prompts[index]
        span = seen.Span(request=f"{name}-a1", start=0, end=20, tokens=20, blocks=[blocks])
        slots = [*range(16 * blocks[0], 16 * blocks[0] + 20)]
        stored = {"stored": dict.fromkeys(slots, 1), "sources": dict.fromkeys(slots, "write.py:1")}
        return [
            seen.Added(request=name, index=index, prompt=prompt),
            seen.Scheduled(batch=index, spans=[span]),
            seen.CacheWritten(batch=index, slots=slots, **stored),
            seen.Answered(request=name, tokens=self.model.generate(prompt, 1), finished=True),
            seen.Stepped(),
        ]

    @property
    def states(self):
        return self.tensors[1]["hidden_states"]

    def change_last(self, kind, **fields):
        at = max(at for at, event in enumerate(self.events) if isinstance(event, kind))
        self.events[at] = self.events[at].model_copy(update=fields)

    def raises(self, owner, **fields):
        self.events.append(
            seen.Raised(owner=owner, error="OSError", text="oops", source="x.py:3", **fields)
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
        result = self.result()
        assert result.verdict == "fail", result.reason
        assert result.max_abs_diff != 0
        return [finding.kind for finding in result.findings]


def test_what_is_right_passes_however_often_it_is_judged():
    scene = Scene()
    assert scene.result() == scene.result()
    assert (scene.result().verdict, scene.result().max_abs_diff) == ("pass", 0)


def test_a_workers_events_may_arrive_at_any_time():
    scene = Scene()
    scene.change_last(seen.CacheWritten, stored=dict.fromkeys(range(48, 68), 2))
    in_order = scene.result()
    scene.events.sort(key=lambda event: isinstance(event, seen.CacheWritten))
    assert (scene.result(), in_order.findings[0].cause) == (in_order, "double-write")


@given(st.integers(0, 19), st.integers(0, 2), st.integers(0, 255), st.integers(0, 15))
def test_any_one_bit_counts(row, column, element, bit):
    scene = Scene()
    scene.states.view(torch.int16)[row, column, element] ^= 1 << bit if bit < 15 else -(1 << 15)
    assert scene.result().requests[1].mismatch_rows == [row]


@given(st.sampled_from([2, 4, 8, 32]), st.data())
def test_no_part_of_a_vector_can_stand_in_for_another(count, data):
    scene = Scene()
    to, source = data.draw(st.permutations(range(count)))[:2]
    parts = scene.states.chunk(count, dim=2)
    parts[to].copy_(parts[source])
    assert scene.result().requests[1].mismatch_rows == [*range(20)]


@pytest.mark.parametrize("narrow", [torch.float16, torch.float8_e5m2, torch.int8, torch.int64])
def test_no_row_survives_a_narrower_type(narrow):
    scene = Scene()
    scene.states.copy_(scene.states.to(narrow).to(torch.bfloat16))
    assert scene.result().requests[1].mismatch_rows == [*range(20)]


@given(st.integers(1, 999), st.integers(0, 32767), st.integers(0, 24), st.integers(0, 2**21 - 1))
def test_a_stamp_reads_back(token, position, layer, context):
    (row,) = stamps.stamped_rows(*torch.tensor([[token], [position], [context], [layer]]))
    assert stamps.read_stamp(row[0]) == (token, position, layer, context)


def test_a_block_that_was_computed_after_another_prefix_is_told_apart():
    scene = Scene({"prompt_len": 20, "repeats": {"request": 0, "start": 16, "tokens": 4}})
    scene.states[16:] = scene.tensors[0]["hidden_states"][16:]
    assert scene.kinds() == ["wrong-context"]
    assert (
        "rows 16-19: the saved hidden states are for the right tokens, but were computed after "
        "the prefix of request 0" in scene.result().reason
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
def test_a_tensor_of_the_wrong_form_fails_though_its_values_may_be_equal(key, change, kind):
    scene = Scene()
    scene.tensors[1][key] = change(scene.tensors[1][key])
    assert scene.kinds() == [kind]


def test_keys_and_files_are_exactly_those_expected():
    scene = Scene()
    scene.tensors[0]["scratch"] = torch.ones(1)
    del scene.tensors[1]["token_ids"]
    scene.extra_files = ["copy.safetensors"]
    assert scene.kinds() == ["wrong-format", "wrong-format", "stray-file"]


@pytest.mark.parametrize(
    ("first", "last", "kind"),
    [
        (ReadAttempt("granted", None), WHOLE, "unfinished-file"),
        (ReadAttempt("granted", "half"), WHOLE, "unfinished-file"),
        (ReadAttempt("none", None), ReadAttempt("none", "whole"), "unfinished-file"),
        (ReadAttempt("missing", "whole"), WHOLE, "missing-lock"),
        (WHOLE, ReadAttempt("missing", "whole"), "missing-lock"),
        (None, ReadAttempt("held", None), "lock-held"),
    ],
)
def test_a_right_file_fails_if_a_client_could_not_have_read_it(first, last, kind):
    scene = Scene()
    scene.attempts[1] = {"first": first, "last": last}
    assert scene.kinds() == [kind]


def test_an_aborted_request_may_leave_nothing_or_a_right_part_but_no_wrong_row():
    scene = Scene()
    scene.change_last(seen.Answered, tokens=[], finished=False)
    scene.events.append(seen.Aborted(request="r1"))
    for left in (None, scene.right(scene.prompts[1][:7])):
        scene.tensors[1] = left
        assert scene.result().verdict == "pass"
    scene.states[5:] = scene.tensors[0]["hidden_states"][5:7]
    assert scene.kinds() == ["leftover"]


def test_a_condition_that_did_not_arise_is_no_pass():
    result = Scene(needs=["preemption"]).result()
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
    result = Scene().raises(owner).result()
    assert (result.verdict, result.bad_input) == (verdict, owner == "bad-input")
    assert result.reason.startswith(reason)


def test_an_exception_that_follows_the_machines_is_not_held_against_vllm():
    assert Scene().raises("machine").raises("vllm").result().verdict == "error"


@pytest.mark.parametrize(
    "kind", [seen.SchedulerBuilt, seen.RunnerBuilt, seen.Scheduled, seen.CacheWritten]
)
def test_right_files_are_no_pass_if_an_observer_saw_nothing(kind):
    scene = Scene()
    scene.events = [event for event in scene.events if not isinstance(event, kind)]
    assert scene.result().cause == "no-evidence"


@pytest.mark.parametrize(
    ("option", "condition"),
    [
        ({"stream": True}, "streamed"),
        ({"stop": True, "max_tokens": 2}, "stop-string"),
        ({"prompt_embeds": True}, "prompt-embeds"),
    ],
)
def test_a_condition_is_not_reached_by_asking_for_it(option, condition):
    scene = Scene({"prompt_len": 20} | option, via="server")
    assert condition not in scene.result().edges
    scene.events.append(seen.Reached(condition=condition, request="r1"))
    assert condition in scene.result().edges


def test_a_refusal_keeps_the_findings_before_it():
    scene = Scene().raises("vllm", refusal="chunked-prefill")
    assert scene.result().verdict == "skip"
    scene.states.zero_()
    assert scene.kinds() == ["zeros"]
