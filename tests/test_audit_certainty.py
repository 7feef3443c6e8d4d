"""`audit --regenerate` lists a file only on evidence that no healthy file could show.

"Listed" in these tests means listed for regeneration. An uncertain finding is reported, but its
file is not listed.
"""

import fcntl
import shutil
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from ehs_repro.formats.row_ranges import RowCollector, RowRanges

from .corpora import WITH_DFLASH

SYSTEM_PROMPT = [1, 15, 16, 17, 18, 19]
write_plain = WITH_DFLASH["plain"]


def prompt(seed, length=20):
    """Return a shared system prompt, then one of a few common first words, then random tokens."""
    random = np.random.default_rng(seed)
    first_word = 100 + random.zipf(1.3) % 8
    return torch.tensor([*SYSTEM_PROMPT, first_word, *random.integers(200, 30_000, length)])


def states_of(tokens, model=0, columns=4, hidden=128):
    """Return fake hidden states, where each row depends on `model` and on the tokens up to it."""
    rows, seed = [], model
    for token in tokens.tolist():
        seed = zlib.crc32(str(token).encode(), seed)
        rows.append(np.random.default_rng(seed).standard_normal((columns, hidden)))
    return torch.tensor(np.array(rows)).bfloat16()


@pytest.fixture
def folder(tmp_path):
    """A folder of ten healthy files, hs_0 to hs_9."""
    (folder := tmp_path / "corpus").mkdir()
    for number in range(10):
        write_plain(folder, number, states_of(prompt(number)), prompt(number))
    return folder


def findings(report):
    return [(Path(f["path"]).name, f["kind"], f["certain"]) for f in report["findings"]]


def padded(states, tokens, count, token, side, fill):
    """Return states, tokens and attention mask, with `count` rows of padding on one side."""
    mask = torch.cat([torch.ones_like(tokens), torch.zeros(count).long()])
    tokens = torch.cat([tokens, torch.full([count], token)])
    states = torch.cat([states, torch.full([count, *states.shape[1:]], fill).to(states.dtype)])
    return [each.roll(count if side == "left" else 0, 0) for each in (states, tokens, mask)]


def _safetensors(**tensors):
    return lambda path: save_file(
        {key: value.contiguous() for key, value in tensors.items()}, f"{path}.safetensors"
    )


def _pickled(**record):
    return lambda path: torch.save(record, f"{path}.pt")


OTHER_LAYOUTS = {
    "one-layer": lambda s, t: _safetensors(hidden_states=s[:, 0], token_ids=t),
    "layers-first": lambda s, t: _safetensors(hidden_states=s.transpose(0, 1), token_ids=t),
    "batched": lambda s, t: _safetensors(hidden_states=s[None, :, 0], token_ids=t[None]),
    "input-ids": lambda s, t: _safetensors(hidden_states=s, input_ids=t),
    "other-key": lambda s, t: _safetensors(features=s, token_ids=t),
    "last-token": lambda s, t: _safetensors(hidden_states=s[-1:], token_ids=t),
    "float-ids": lambda s, t: _safetensors(hidden_states=s, token_ids=t.float()),
    "pooled": lambda s, t: _pickled(hidden_states=s[:8, 0], input_ids=t.repeat(8, 1)),
    "recurrent": lambda s, t: _pickled(hidden_state=torch.zeros(2, 64), epoch=3),
}


@st.composite
def healthy_runs(draw):
    """Draw a function that writes one run's files from a given number on, and returns the next."""
    model, files = draw(st.integers(0, 3)), draw(st.integers(1, 7))
    columns, hidden = draw(st.sampled_from([1, 3, 4])), draw(st.sampled_from([64, 128, 192]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    layout = draw(st.sampled_from([*WITH_DFLASH, *OTHER_LAYOUTS, "padded", "padded", "padded"]))
    is_near_model_0 = draw(st.booleans())  # Resembles a nearby layer or a fine-tuned model.
    masks = draw(st.sampled_from([(), ("loss_mask",), ("attention_mask", "loss_mask")]))
    token, side = draw(st.sampled_from([0, -100, 50_256])), draw(st.sampled_from(["left", "right"]))
    fill = draw(st.sampled_from([0.0, 1.0, torch.nan]))

    def write(folder, first):
        for number in range(first, first + files):
            states = states_of(tokens := prompt(number), model, columns, hidden)
            if is_near_model_0 and model:
                weights = torch.linspace(0, 2, len(tokens)).sqrt()[:, None, None] * 2
                states = states_of(tokens, 0, columns, hidden) + weights * states
            states = states.to(dtype)
            if layout == "padded":
                states, tokens, mask = padded(states, tokens, 2 + number % 5, token, side, fill)
                write_plain(folder, number, states, tokens, **{key: mask.clone() for key in masks})
            elif layout in WITH_DFLASH:
                WITH_DFLASH[layout](folder, number, states, tokens)
            else:
                OTHER_LAYOUTS[layout](states, tokens)(folder / f"hs_{number}")
        return first + files

    return write


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(healthy_runs(), min_size=1, max_size=3))
@pytest.mark.sweep
def test_healthy_runs_mixed_in_one_folder_list_nothing(audit_in_process, tmp_path, runs):
    folder, count = Path(tempfile.mkdtemp(dir=tmp_path)), 0
    for write in runs:
        count = write(folder, count)
    # Rename the files, because mixing two layouts would leave gaps in each layout's file numbers.
    for path in sorted(folder.iterdir()):
        path.rename(path.with_name(f"cmpl-{path.name}"))
    write_plain(folder, 0, states_of(prompt(99)), prompt(99))
    _, listed, report = audit_in_process(folder=folder)
    assert listed == [], report["findings"]
    shutil.rmtree(folder)


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_file_in_another_layout_is_reported_but_not_listed(audit_in_process, folder, layout):
    OTHER_LAYOUTS[layout](states_of(prompt(10)), prompt(10))(folder / "hs_10")
    status, listed, _ = audit_in_process()
    assert (status in (1, 3), listed) == (True, [])


@pytest.mark.parametrize(("files", "difference"), [(2, {"model": 7}), (1, {"columns": 3})])
def test_a_few_files_from_another_run_are_reported_but_not_listed(
    audit_in_process, folder, files, difference
):
    for number in range(10, 10 + files):
        write_plain(folder, number, states_of(prompt(number), **difference), prompt(number))
    status, listed, report = audit_in_process()
    assert (status, listed) == (1, [])
    assert {"hs_10.safetensors"} <= {name for name, *_ in findings(report)}


def test_two_runs_that_disagree_on_shared_prefixes_list_nothing(audit_in_process, folder):
    for number in range(100):
        write_plain(folder, number, states_of(prompt(number), model=number >= 60), prompt(number))
    assert audit_in_process()[:2] == (1, [])


def test_file_with_one_outlier_row_in_a_shared_prefix_is_listed(audit_in_process, folder):
    states = states_of(prompt(10))
    states[4, 2] = states_of(prompt(10), model=7)[4, 2]
    path = write_plain(folder, 10, states, prompt(10))
    assert audit_in_process()[:2] == (1, [path])


def test_files_with_the_same_stale_row_are_listed_and_its_source_is_not(audit_in_process, folder):
    for number in (10, 11):
        states = states_of(prompt(number))
        states[3] = states_of(prompt(0))[15]
        write_plain(folder, number, states, prompt(number))
    assert [path.name for path in audit_in_process()[1]] == [f"hs_1{n}.safetensors" for n in (0, 1)]


@pytest.mark.parametrize(
    ("masks", "status"), [((), 1), (("loss_mask",), 0), (("attention_mask",), 0)]
)
def test_zero_padding_passes_only_with_a_mask(audit_in_process, folder, masks, status):
    for number, count in ((10, 12), (11, 1)):
        tokens = prompt(number)
        states, tokens, mask = padded(states_of(tokens), tokens, count, 50_256, "right", 0.0)
        write_plain(folder, number, states, tokens, **{key: mask.clone() for key in masks})
    assert audit_in_process()[:2] == (status, [])


def test_damage_in_the_unpadded_rows_of_a_padded_file_is_listed(audit_in_process, folder):
    states, tokens, mask = padded(states_of(prompt(10)), prompt(10), 12, 0, "right", 0.0)
    states[26] = 0
    path = write_plain(folder, 10, states, tokens, attention_mask=mask)
    _, listed, report = audit_in_process()
    assert (listed, report["findings"][0]["rows"]) == ([path], [26])


@pytest.mark.parametrize(
    ("factor", "kind", "is_certain"),
    [(1e6, "huge", True), (1e-30, "tiny", True), (1e4, "huge", False), (1e-4, "tiny", False)],
)
@pytest.mark.parametrize("layout", ["plain", "fp8", "specforge"])
def test_huge_and_tiny_rows_are_found(audit_in_process, tmp_path, layout, factor, kind, is_certain):
    (folder := tmp_path / "corpus").mkdir()
    states = states_of(tokens := prompt(0, 60))
    states[30:] *= factor
    WITH_DFLASH[layout](folder, 0, states, tokens)
    (finding,) = audit_in_process()[2]["findings"]
    # The fp8 writer's minimum scale rounds these rows to zero.
    if (layout, factor) == ("fp8", 1e-30):
        kind = "zero-rows"
    assert (finding["kind"], finding["certain"]) == (kind, is_certain)
    assert finding["rows"] == [*range(30, 67)]


def test_untrained_embedding_and_massive_activation_are_not_findings(audit_in_process, folder):
    states = states_of(prompt(10))
    states[12, 0] *= 1e-21
    states[13, 1:, 5] = 3e5
    write_plain(folder, 10, states, prompt(10))
    assert audit_in_process()[0] == 0


def test_zeroed_token_ids_are_an_uncertain_finding(audit_in_process, folder):
    write_plain(folder, 10, states_of(prompt(10), model=7), torch.zeros_like(prompt(10)))
    assert findings(audit_in_process()[2]) == [("hs_10.safetensors", "bad-token-ids", False)]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_overwritten_bytes_in_a_torch_file_fail_its_checksum(
    audit_in_process, folder, has_checksums, request
):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(has_checksums)
    path = WITH_DFLASH["specforge"](folder, 0, states_of(prompt(0)), prompt(0))
    data, other = bytearray(path.read_bytes()), states_of(prompt(0), model=7)[:2]
    data[16_384:18_432] = other.view(torch.uint8).numpy().tobytes()
    path.write_bytes(data)
    assert audit_in_process()[:2] == ((1, [path]) if has_checksums else (0, []))


def test_lock_without_a_data_file_is_an_uncertain_finding_unless_held(
    audit_in_process, folder, write
):
    write("corpus/.cache/huggingface/download/hs_0.safetensors.lock", "")
    with write("corpus/cmpl-99-0.safetensors.lock", "").open() as lock:
        assert findings(audit_in_process()[2]) == [("cmpl-99-0.safetensors", "missing-file", False)]
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert audit_in_process()[0] == 0


@given(st.sets(st.integers(0, 200)))
def test_row_ranges_hold_exactly_their_rows(rows):
    collector = RowCollector()
    for row in rows:
        collector.add(row)
    ranges = collector.ranges()
    assert ([*ranges], len(ranges)) == (sorted(rows), len(rows))
    assert ranges == RowRanges.from_rows(rows) == RowRanges.from_bounds(ranges.bounds)


@pytest.mark.parametrize("damage", ["nan", "stuck"])
def test_fully_damaged_file_uses_under_ten_kilobytes_of_memory(
    warm_cli, audit_in_process, tmp_path, damage
):
    """At that rate, the findings for 100,000 damaged files fit in 1 GB."""
    row = torch.full([1, 1, 32], torch.nan) if damage == "nan" else torch.randn(1, 1, 32)

    def peak(files):
        (folder := tmp_path / str(files)).mkdir()
        for number in range(files):
            write_plain(
                folder, number, row.repeat(4096, 1, 1).half(), torch.randperm(30_000)[:4096]
            )
        tracemalloc.start()
        status = warm_cli("audit", folder, "--json", tmp_path / "report.json").returncode
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert status == 1
        return peak_bytes

    peak(1)  # Warm up imports and caches.
    assert peak(120) - peak(20) < 100 * 10_000


class TestWithTheModel:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=30_000, num_hidden_layers=3, initializer_range=0.1, **sizes)
        llama = LlamaForCausalLM(config).requires_grad_(False)
        llama.save_pretrained(folder := tmp_path_factory.mktemp("model"))

        def states(tokens):
            layers = llama(tokens[None], output_hidden_states=True).hidden_states[1:3]
            return torch.stack(layers, dim=2)[0].bfloat16()

        return folder, states

    @pytest.mark.full
    def test_rows_that_match_another_files_tokens_are_listed(
        self, audit_in_process, tmp_path, model
    ):
        """Simulate a batch that ran in reverse but was split by the original prompt lengths."""
        prompts = [prompt(number, 20 + 3 * number)[7:] for number in range(8)]
        joined = torch.cat([*map(model[1], reversed(prompts))])
        (folder := tmp_path / "corpus").mkdir()
        for number, rows in enumerate(joined.split([*map(len, prompts)])):
            write_plain(folder, number, rows, prompts[number])
        status, listed, report = audit_in_process("--model", model[0], "--sample", 4)
        assert (status, len(listed), [c["layer"] for c in report["columns"]]) == (1, 4, [1, 2])
        assert any(" of the tokens of " in each["detail"] for each in report["findings"])

    @pytest.mark.full
    def test_padding_and_other_runs_are_not_listed(self, audit_in_process, tmp_path, model):
        (folder := tmp_path / "corpus").mkdir()
        for number, side in enumerate(["left", "right"]):
            tokens = prompt(number)[7:]
            states, tokens, mask = padded(model[1](tokens), tokens, 5, 0, side, 0.0)
            write_plain(folder, number, states, tokens, attention_mask=mask)
        for number, hidden in ((2, 128), (3, 64)):
            tokens = prompt(number)[7:]
            write_plain(folder, number, states_of(tokens, columns=2, hidden=hidden), tokens)
        _, listed, report = audit_in_process("--model", model[0])
        wrong = {name[3] for name, kind, _ in findings(report) if kind == "wrong-rows"}
        assert (listed, wrong) == ([], {"2", "3"})
