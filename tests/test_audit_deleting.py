"""`audit` on a real model's hidden states never lists a healthy file or passes a damaged one.

"Listed" in these tests means listed for regeneration, after which a user would delete the file.
"""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from .corpora import LAYOUTS, WITH_DFLASH
from .helpers import assert_refused

pytestmark = pytest.mark.full

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = [2, 15, 27, 30]
QUESTIONS = [
    "Why is the sky blue on a clear day, and why does it turn red when the sun goes down?",
    "Write a function that returns the larger of two numbers, and then a test for that function.",
    "My train leaves at nine and the walk to the station takes an hour. When do I have to get up?",
    "Name three rivers in Europe, and say which of the three is the longest and where it ends.",
    "Translate this sentence into French: the cat is asleep on the chair beside the open window.",
    "How many eggs do I need for a cake for six people, if a cake for four takes two of them?",
]
plain = LAYOUTS["plain"]
in_every_layout = pytest.mark.parametrize("layout", WITH_DFLASH)


@pytest.fixture(scope="module")
def every_layer():
    """For each question, the states [tokens, layer ids 0 to N, hidden] and the token ids.

    All the chats start with the same system prompt.
    """
    model = AutoModel.from_pretrained(PRETRAINED, dtype=torch.float32).requires_grad_(False)
    tokenizer, final, chats = AutoTokenizer.from_pretrained(PRETRAINED), [], []
    model.norm.register_forward_pre_hook(lambda _, args: final.extend(args))
    for question in QUESTIONS:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], tokenize=False
        )
        tokens = tokenizer(text, return_tensors="pt").input_ids
        *inner, _ = model(tokens, output_hidden_states=True).hidden_states
        chats.append((torch.stack([*inner, final[-1]], dim=2)[0], tokens[0]))
    return chats


@pytest.fixture
def chats(every_layer):
    def with_ids(ids=IDS, dtype=torch.bfloat16):
        """Return (states, tokens) for each chat, with only these layer ids.

        Every layer after the embedding gets independent noise, as if each chat ran in a different
        batch.
        """
        torch.manual_seed(0)
        noise = 0.01 * (torch.tensor(ids) > 0)[:, None]
        chosen = [(states[:, ids], tokens) for states, tokens in every_layer]
        return [((s * (1 + noise * torch.randn(s.shape))).to(dtype), t) for s, t in chosen]

    return with_ids


@pytest.fixture
def corpus(tmp_path):
    """A function that saves samples as numbered files in one layout, and returns their paths."""

    def save(samples, layout="plain", folder="run", first=0):
        (folder := tmp_path / "corpus" / folder).mkdir(parents=True, exist_ok=True)
        return [WITH_DFLASH[layout](folder, first + at, *each) for at, each in enumerate(samples)]

    return save


@pytest.fixture
def audit(audit_in_process):
    return audit_in_process


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


@pytest.mark.parametrize("ids", [IDS, [0, 1, 3, 29, 30], [*range(1, 31)]], ids=len)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@in_every_layout
def test_healthy_corpus_has_no_findings(audit, corpus, chats, layout, dtype, ids):
    corpus(chats(ids, dtype), layout)
    status, _, report = audit()
    assert (status, report["findings"], report["files"]) == (0, [], len(QUESTIONS))


@in_every_layout
def test_weights_and_unrelated_files_are_skipped(audit, corpus, chats, layout):
    folder = corpus(chats(), layout)[0].parent
    for name in ("adapter_model", "consolidated", "model-00001-of-00002"):
        save_file({"lm_head.weight": torch.zeros(4, 4)}, folder / f"{name}.safetensors")
    os.truncate(folder / "consolidated.safetensors", 100)
    (folder / "._hs_0.safetensors").write_bytes(b"\0\5\x16\7" + bytes(4092))
    torch.save({"step": torch.ones(1)}, folder / "100.pt")
    torch.save({"input_ids": torch.ones(9).long()}, folder / "tokenized.pt")
    status, listed, report = audit()
    assert (status, listed, sum(report["skipped"].values())) == (0, [], 6)


@in_every_layout
def test_empty_file_is_listed_only_if_named_like_the_state_files(audit, corpus, chats, layout):
    paths = corpus(chats(), layout)
    (paths[0].parent / "optimizer.pt").touch()
    assert audit()[:2] == (3, [])
    os.truncate(paths[2], 0)
    assert audit()[:2] == (1, [paths[2]])


def test_modelopt_files_with_no_aux_layers_or_a_repeated_last_layer_are_not_listed(
    audit, corpus, chats
):
    for path in corpus(chats(), "modelopt"):
        record = torch.load(path, weights_only=False)
        torch.save(record | {"aux_hidden_states": torch.empty(0)}, path)
    assert audit()[:2] == (0, [])
    corpus([(states[:, [0, 3, 3]], tokens) for states, tokens in chats()], "modelopt")
    assert audit()[:2] == (1, [])


@pytest.mark.parametrize("first", [0, len(QUESTIONS)], ids=["from-zero", "numbered-on"])
@pytest.mark.parametrize("ids", [[8, 15, 22, 30], [2, 15, 30]], ids=["as-many", "fewer"])
@in_every_layout
def test_two_runs_with_different_layer_ids_are_both_healthy(
    audit, corpus, chats, layout, ids, first
):
    corpus(chats(), layout, "a")
    corpus(chats(ids)[:2], layout, "b", first)
    status, _, report = audit()
    assert (status, [run["files"] for run in report["runs"]]) == (0, [len(QUESTIONS), 2])
    assert "Compared as 2 runs" in report["stderr"]


def test_folders_with_consecutive_file_numbers_are_one_run(audit, corpus, chats):
    samples = chats()
    samples[4][0][5] = samples[4][0][5, [1, 0, 2, 3]]
    paths = corpus(samples[:3], folder="rows_0") + corpus(samples[3:], folder="rows_3", first=3)
    _, listed, report = audit()
    assert (listed, [len(run["folders"]) for run in report["runs"]]) == ([paths[4]], [2])


@pytest.mark.parametrize("link", [os.symlink, os.link])
@in_every_layout
def test_folder_of_links_to_a_subset_reports_no_missing_files(audit, corpus, chats, layout, link):
    paths = corpus(chats(), layout)
    (val := paths[0].parent.with_name("val")).mkdir()
    for path in paths[::2]:
        link(path, val / path.name)
    assert (audit()[0], audit()[2]["files"]) == (0, len(paths))
    if link is os.symlink:
        assert audit(folder="corpus/val")[0] == 0
    os.truncate(paths[2], 5000)
    assert audit()[1] == [paths[2], *([val / paths[2].name] if link is os.link else [])]


LATE_ROWS = slice(30, None)
DAMAGE = {
    "nan-in-the-final-state": (lambda s: s[35, -1, 5].fill_(torch.nan), {"nan", "bad-scale"}),
    "zero-final-state": (lambda s: s[:, -1].zero_(), {"zero-layer", "partly-zero"}),
    "zero-layer": (lambda s: s[:, 1].zero_(), {"zero-layer", "partly-zero"}),
    "copied-layer": (lambda s: s[:, 2].copy_(s[:, 0]), {"duplicate-columns"}),
    "shard-of-4": (lambda s: s[LATE_ROWS, :, 144:288].zero_(), {"partly-zero"}),
    "shard-of-8": (lambda s: s[LATE_ROWS, :, 360:432].zero_(), {"partly-zero"}),
    "shard-of-8-in-one-layer": (lambda s: s[LATE_ROWS, 2, 72:144].zero_(), {"partly-zero"}),
    "1e38": (lambda s: s[35].fill_(1e38), {"huge"}),
    "garbage": (lambda s: s[35].mul_(1e20), {"huge"}),
    "constant": (lambda s: s[35].fill_(0.5), {"constant"}),
    "constant-layer": (lambda s: s[35, 1].fill_(-3), {"constant"}),
    "swapped-in-a-row": (lambda s: s[5].copy_(s[5, [3, 1, 2, 0]]), {"prefix-conflict"}),
    "stuck": (lambda s: s[LATE_ROWS].copy_(s[29]), {"foreign-rows"}),
    **{
        f"stale-in-column-{at}": (
            lambda s, at=at: s[36:39, at].copy_(s[30:33, at]),
            {"foreign-rows"},
        )
        for at in range(4)
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
@in_every_layout
def test_only_the_damaged_file_is_listed(audit, corpus, chats, layout, damage):
    (corrupt, expected), samples = DAMAGE[damage], chats()
    corrupt(samples[3][0])
    paths = corpus(samples, layout)
    status, listed, report = audit()
    assert (status, listed) == (1, [paths[3]]), report["findings"]
    assert kinds(report) & expected


@in_every_layout
def test_file_with_swapped_columns_is_reported_but_not_listed(audit, corpus, chats, layout):
    samples = chats()
    samples[3][0].copy_(samples[3][0][:, [3, 1, 2, 0]])
    corpus(samples, layout)
    status, listed, report = audit()
    assert (status, listed, kinds(report)) == (1, [], {"prefix-conflict"})


@pytest.mark.parametrize("other", [[2, 16, 27, 30], [3, 15, 27, 30], [2, 11, 29, 30]], ids=str)
def test_file_with_nearby_layer_ids_is_not_listed(audit, corpus, chats, other):
    corpus([*chats()[:5], chats(other)[5]])
    assert audit()[1] == []


@pytest.mark.parametrize("column", range(4))
@in_every_layout
def test_rows_copied_between_files_never_get_the_healthy_file_listed(
    audit, corpus, chats, layout, column
):
    samples = chats()
    samples[3][0][36:39, column] = samples[1][0][30:33, column]
    paths = corpus(samples, layout)
    status, listed, report = audit()
    reported = {(Path(each["path"]), each["certain"]) for each in report["findings"]}
    assert (status, listed, reported) == (1, [], {(paths[1], False), (paths[3], False)})
    # A second file of the same prompt shows which of the two files the rows belong to.
    corpus(samples[1:2], layout, first=len(samples))
    assert audit()[1] == [paths[3]]


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        ("dspark", "target_last_hidden_states"),
        ("dspark", "hidden_states"),
        ("dflash", "hidden_states"),
        ("specforge", "hidden_state"),
        ("specforge", "aux_hidden_state"),
        ("modelopt", "hidden_states"),
        ("torchspec", "last_hidden_states"),
        ("torchspec", "input_ids"),
    ],
)
@pytest.mark.parametrize("change", ["none", "short", "absent"])
def test_missing_or_short_training_tensor_is_reported(audit, corpus, chats, layout, key, change):
    paths = corpus(chats(), layout)
    record = torch.load(paths[5], weights_only=False)
    tensor = record.pop(key)
    rows = tensor.dim() - 1 if key == "input_ids" else tensor.dim() - 2
    changed = {"none": {key: None}, "short": {key: tensor.narrow(rows, 0, 9)}, "absent": {}}
    torch.save(record | changed[change], paths[5])
    # A file that lacks one of its two state tensors may be a healthy file in another layout.
    may_be_healthy = change == "absent" and key != "input_ids" and layout != "dflash"
    may_be_healthy |= change == "none" and key in ("aux_hidden_state", "last_hidden_states")
    assert audit()[:2] == (1, [] if may_be_healthy else [paths[5]])


def test_bad_loss_mask_is_listed(audit, corpus, chats):
    paths = corpus(chats(), "modelopt")
    for path, mask in ((paths[0], torch.ones(3)), (paths[1], None)):
        record = torch.load(path, weights_only=False)
        mask = record["loss_mask"] * torch.nan if mask is None else mask
        torch.save(record | {"loss_mask": mask}, path)
    _, listed, report = audit()
    assert (listed, kinds(report)) == (paths[:2], {"bad-mask"})


def test_states_in_an_unreadable_form_are_not_judged(audit, corpus, chats):
    paths = corpus(chats(), "dflash")
    record = torch.load(paths[1], weights_only=False)
    torch.save(record | {"input_ids": record["input_ids"].tolist()}, paths[1])
    torch.save({"step": 1}, paths[2])
    status, listed, report = audit()
    assert (status, listed, len(report["unjudged"])) == (3, [], 2)


def test_two_tokens_may_share_an_embedding(audit, corpus, chats):
    samples = chats([0, 15, 30])
    states, tokens = samples[0]
    assert tokens[33] != tokens[34]
    states[tokens == tokens[34], 0] = states[33, 0].clone()
    corpus(samples[:1])
    assert audit()[0] == 0


def test_off_by_one_layer_ids_list_nothing_and_the_matching_ids_are_reported(audit, corpus, chats):
    corpus(chats())
    options = ("--model", PRETRAINED, "--sample", 3, "--layers", 3, 16, 28)
    status, listed, report = audit(*options)
    assert (status, listed, kinds(report)) == (1, [], {"wrong-layer"})
    note = "The files hold ids 2,15,27,30. If you meant to save other ids, all 6 files"
    assert note in report["stderr"]


def test_model_resolves_uncertain_findings_and_judges_each_run_separately(audit, corpus, chats):
    samples = chats()
    samples[3][0][36:39] = samples[1][0][30:33]
    paths = corpus(samples, "dflash")
    corpus(chats([8, 15, 22, 30])[:1], "speculators-list", "other")
    _, listed, report = audit("--model", PRETRAINED, "--sample", 4)
    assert listed == [paths[3]]
    assert {Path(each["path"]) for each in report["findings"]} == {paths[3]}


def test_layer_id_that_is_also_a_folder_name_is_refused(warm_cli, tmp_path, monkeypatch):
    (tmp_path / "4").mkdir()
    monkeypatch.chdir(tmp_path)
    assert_refused(warm_cli("audit", "--model", "m", "--layers", 2, 4), "write ./4")
    assert_refused(warm_cli("audit", "--model", "m", "--layers", "2,3", 4), "states in 4")
