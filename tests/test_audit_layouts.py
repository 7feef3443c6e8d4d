"""`audit` on each tool's file layout, its checks across files, and the files it cannot judge."""

import json
import os
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ehs_repro.audit import joins
from ehs_repro.reports.console import counting
from ehs_repro.saved_files.layouts.sample import as_floats
from ehs_repro.saved_files.scan import scan_file

from .corpora import LAYOUTS
from .helpers import COMMAND, assert_refused, audit, cli

write_plain = LAYOUTS["plain"]


@pytest.fixture(autouse=True)
def empty_cache_and_fixed_seed(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path_factory.mktemp("cache")))
    torch.manual_seed(0)


def random_sample():
    return torch.randn(40, 4, 64).bfloat16(), torch.randperm(50_000)[:40]


def found(*arguments):
    findings = audit(*arguments)[1]["findings"]
    return [(Path(each["path"]).name, each["kind"], each["rows"]) for each in findings]


DAMAGE = {
    "sound": (lambda states, tokens: None, []),
    "zero-row": (lambda states, tokens: states[39].zero_(), [("zero-rows", [39])]),
    "first-column": (
        lambda states, tokens: states[1:, 0].zero_(),
        [("zero-rows", [*range(1, 40)])],
    ),
    "padding-token": (lambda states, tokens: states[7, 0].zero_(), []),
    "half": (lambda states, tokens: states[3, :, 32:].zero_(), [("partly-zero", [3])]),
    "every-other": (lambda states, tokens: states[4, 1, ::2].zero_(), [("partly-zero", [4])]),
    "copy": (lambda states, tokens: states[:, 3].copy_(states[:, 1]), [("duplicate-columns", [])]),
    "negative": (lambda states, tokens: tokens[5].fill_(-1), [("bad-token-ids", [5])]),
    "massive": (lambda states, tokens: (states[:, 0].mul_(0.02), states[0, 2, 0].fill_(3e4)), []),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_check_applies_to_each_layout(tmp_path, layout, damage):
    corrupt, expected = DAMAGE[damage]
    corrupt(*(sample := random_sample()))
    scanned = scan_file(str(LAYOUTS[layout](tmp_path, 0, *sample)), quick=False)
    assert [(each.kind, [*each.rows]) for each in scanned.findings] == expected
    assert (scanned.row_shape, scanned.unjudged) == ([4, 64], None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_short_file_is_truncated_unless_still_open_for_writing(tmp_path, layout):
    os.truncate(path := LAYOUTS[layout](tmp_path, 0, *random_sample()), 3000)
    assert [each.kind for each in scan_file(str(path), quick=True).findings] == ["truncated"]
    with path.open("ab"):
        scanned = scan_file(str(path), quick=True)
    assert (scanned.findings, "moved in" in scanned.unjudged) == ([], True)


@pytest.mark.parametrize("name", ["E4M3", "E5M2"])
def test_fp8_decoding_matches_torch_for_every_value(name):
    dtype = torch.float8_e4m3fn if name == "E4M3" else torch.float8_e5m2
    bits = torch.arange(256).to(torch.uint8)
    np.testing.assert_array_equal(as_floats(bits.numpy(), f"F8_{name}"), bits.view(dtype).float())


@pytest.mark.parametrize("scale", [0, torch.nan, -1])
def test_bad_fp8_scale_is_found(tmp_path, scale):
    tensors = load_file(path := LAYOUTS["fp8"](tmp_path, 0, *random_sample()))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["hidden_states_scales"][3] = scale
    save_file(tensors, path)
    assert [(each.kind, [*each.rows]) for each in scan_file(str(path), False).findings] == [
        ("bad-scale", [3])
    ]


def test_float_token_ids_and_invalid_safetensors_offsets_are_found(tmp_path):
    states, tokens = random_sample()
    write_plain(tmp_path, 0, states, tokens.float())
    path = write_plain(tmp_path, 1, *random_sample())
    path.write_bytes(path.read_bytes().replace(b"[0,320]", b"[8,328]", 1))
    assert [kind for _, kind, _ in found(tmp_path)] == ["bad-token-ids", "unreadable"]


def test_pickles_are_not_executed_and_skipped_files_are_counted(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    states, tokens = random_sample()
    torch.save(
        {"hidden_states": states.flatten(1), "input_ids": tokens, "x": Trap()}, tmp_path / "a.pt"
    )
    torch.save({"step": torch.ones(1)}, tmp_path / "optimizer.pt")
    (tmp_path / "notes.txt").touch()
    finished, report = audit(tmp_path)
    assert (finished.returncode, report["files"], (tmp_path / "sprung").exists()) == (0, 1, False)
    assert report["skipped"] == {"another kind of file": 1, "no hidden states in it": 1}


def test_rows_of_another_request_are_found_without_a_model(tmp_path):
    first, second, third, bystander = (random_sample() for _ in range(4))
    second[0][:2] = first[0][10:12]
    third[0][5] = third[0][20]
    for number, sample in enumerate((first, second, third, bystander)):
        write_plain(tmp_path, number, *sample)
    assert [(name[3], rows) for name, _, rows in found(tmp_path)] == [
        ("2", [5, 20]),
        ("0", [10, 11]),
        ("1", [0, 1]),
    ]
    write_plain(tmp_path, 4, *first)  # A second file of the same prompt shows that hs_0 is healthy.
    assert [name[3] for name, _, _ in found(tmp_path)] == ["2", "1"]


def test_join_keeps_groups_whole_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(joins, "_ROWS_AT_ONCE", 7)
    keys = np.random.default_rng(0).integers(0, 9, (20, 5)).astype("u8") << np.uint64(60)
    with joins.joining(tmp_path / "join", counting) as join:
        join.pick(
            "keys", 20, ({"key": row} for row in keys), "SELECT key FROM fingerprints WHERE key > 0"
        )
        sizes = {group["key"][0]: len(group["key"]) for group in join.groups()}
    assert sizes == Counter(keys[keys > 0])
    assert list(tmp_path.iterdir()) == []


def test_shared_prefix_is_judged_by_majority_and_only_up_to_an_image(tmp_path):
    states, tokens = random_sample()
    tokens[20:30] = 7
    for number in range(3):
        noisy = states * (1 + 0.02 * torch.randn(states.shape)).bfloat16()
        noisy[20:] = random_sample()[0][20:]
        noisy[4] = random_sample()[0][4] if number == 1 else noisy[4]
        write_plain(tmp_path, number, noisy, tokens)
    assert found(tmp_path) == [("hs_1.safetensors", "prefix-conflict", [4])]


def test_folders_share_one_file_sequence_unless_their_numbers_repeat(tmp_path):
    for folder, numbers in {"a/even": (0, 2, 6), "a/odd": (1, 3, 5), "b": (0, 1, 100_000)}.items():
        (tmp_path / folder).mkdir(parents=True)
        for number in numbers:
            write_plain(tmp_path / folder, number, *random_sample())
    report = audit(tmp_path, "--regenerate", tmp_path / "list")[1]
    assert [(Path(f["path"]).name, f["numbers"]) for f in report["findings"]] == [
        ("hs_4.safetensors", None),
        ("hs_2.safetensors", [2, 99_999]),
    ]
    assert len((tmp_path / "list").read_text().splitlines()) == 99_999


def test_manifest_reveals_missing_files_and_a_dangling_link_is_not_judged(tmp_path):
    LAYOUTS["torchspec"](tmp_path, 0, *random_sample())
    entries = [{"data_id": str(n), "file": f"s{n}.pt", "split": "train"} for n in (0, 1)]
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, entries)))
    (tmp_path / "shard").symlink_to("unmounted")
    assert found(tmp_path) == [("s1.pt", "missing-file", [])]
    assert [Path(each["path"]).name for each in audit(tmp_path)[1]["unjudged"]] == ["shard"]


@pytest.mark.full
def test_dataset_reveals_mismatched_tokens_and_missing_first_and_last_files(tmp_path):
    import datasets

    samples = [random_sample() for _ in range(5)]
    rows = datasets.Dataset.from_dict({"input_ids": [tokens.tolist() for _, tokens in samples]})
    rows.save_to_disk(tmp_path / "dataset")
    (corpus := tmp_path / "corpus").mkdir()
    for number, row in ((1, 1), (2, 4), (3, 3)):
        write_plain(corpus, number, *samples[row])
    findings = audit(corpus, "--dataset", tmp_path / "dataset")[1]["findings"]
    assert [(Path(each["path"]).name[3], each["detail"]) for each in findings] == [
        ("0", ""),
        ("4", ""),
        ("2", "its tokens match row 4 of the dataset, but its name says row 2"),
    ]


def unprivileged(*arguments, **options):
    """Run `ehs-repro` subject to file permissions, which root would otherwise bypass."""
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    command = [*drop, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_inaccessible_or_unknown_files_are_never_listed_for_regeneration(tmp_path):
    write_plain(tmp_path, 0, *random_sample()).chmod(0)
    (tmp_path / "closed").mkdir(0)
    write_plain(tmp_path, 2, random_sample()[0].view(torch.uint8), random_sample()[1])
    finished = unprivileged("audit", tmp_path, "--regenerate", "-")
    assert (finished.returncode, finished.stdout) == (3, "")
    for cause in ("read: Permission denied", "listed: Permission denied", "unknown dtype U8"):
        assert cause in finished.stderr


def test_unwritable_cache_folder_is_reported(tmp_path):
    write_plain(tmp_path, 0, *random_sample())
    Path(os.environ["EHS_REPRO_CACHE"]).chmod(0o500)
    assert_refused(unprivileged("audit", tmp_path), "cache folder", "EHS_REPRO_CACHE")


def test_hostile_file_name_is_safe_in_the_regenerate_list_and_the_html_report(write, tmp_path):
    states, tokens = random_sample()
    states[3] = torch.nan
    name = '<img src="x">\nhs_0.safetensors'
    path = write_plain(tmp_path, 0, states, tokens).rename(tmp_path / name)
    assert cli("audit", tmp_path, "--regenerate", "-").stdout == ""
    options = ("--regenerate", "-", "--null", "--html", tmp_path / "page.html")
    assert cli("audit", tmp_path, *options).stdout == f"{path}\0"
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert (str(path) in texts, "svg" in tags, tags & {"img", "script", "link"}) == (
        True,
        True,
        set(),
    )
