"""Loading case files: error messages, encodings, limits, and the shipped cases and records."""

import pytest

from ehs_repro.catalog import records, shipped
from ehs_repro.catalog.loading import load_case, load_cases, shipped_cases
from ehs_repro.catalog.parsing import parse_settings
from ehs_repro.errors import InputError

from ..helpers import REQUEST, SMALL_CASE

VARIANT = "[[variants]]\nwhen = 'cache-too-small'\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "requests is missing"),
        ("requests = []", "at least 1 item"),
        (
            "[[requests]]\nprompt_length = 8",
            "requests[0].prompt_length is not a known key. Did you mean 'prompt_len'?",
        ),
        ("layer = [1]\n" + REQUEST, "Did you mean 'layers'?"),
        (REQUEST + "shares_prefix = { reqest = 0, tokens = 1 }", "Did you mean 'request'?"),
        (REQUEST + "[upstream]\nafected = '>1'", "Did you mean 'affected'?"),
        (REQUEST + "[upstream]\naffected = '0.22'", "upstream.affected Invalid specifier"),
        (
            "[[requests]]\nprompt_len = '8'",
            "requests[0].prompt_len is '8', but should be a valid integer",
        ),
        ("[[requests]]\nprompt_len = 1000000000", "less than or equal to 32768"),
        ("[[requests]]\nprompt_len = 30000\n" * 35, "the limit is 1048576"),
        (REQUEST * 16_385, "at most 16384 items"),
        ("soak = 8\nvia = 'server'\n" + REQUEST, "soak needs one process"),
        ("high_token_ids = true\nmodel = 'llama'\n" + REQUEST, "needs the stamped model"),
        ("#" * 2**21, "larger than the limit"),
        (
            "[engine]\nmax_model_len = 65\n" + REQUEST + "[[requests]]\nprompt_len = 80",
            "requests[1].prompt_len is 80, but engine.max_model_len is 65.",
        ),
        ("[engine]\nenforce_eager = 'yes'\n" + REQUEST, "must be true or false"),
        ("[engine]\nnum_gpu_blocks_override = 99999999\n" + REQUEST, "from 1 to 1048576"),
        (
            "[engine]\nnum_gpu_blocks_override = 60000\nblock_size = 1024\n" + REQUEST,
            "the cache would take",
        ),
        ("[engine]\nmodel = 'x'\n" + REQUEST, "set by the harness"),
        ("layers = [2, 25]\n" + REQUEST, "has ids 0 to 24"),
        ("layers = [2, 2]\n" + REQUEST, "more than once"),
        (REQUEST + "arrive_step = 3\nabort_step = 1", "arrives at step 3"),
        (REQUEST + "shares_prefix = { request = 0, tokens = 1 }", "listed before it"),
        ("patches = ['mask-paddin']\n" + REQUEST, "Did you mean 'mask-padding'?"),
        ("[[requests]\n", "not valid TOML"),
        ("[[requests]]\nprompt_len =\xa08", r"'prompt_len =\xa08'"),
        (REQUEST.encode("utf-16"), "is not UTF-8"),
        ("[[requests]]\nprompt_len = " + "9" * 5000, "does not fit in 64 bits"),
        (REQUEST + "[engine]\nseed = 0x" + "f" * 5000, "does not fit in 64 bits"),
        ("a." * 200_000 + "a = 1\n" + REQUEST, "nested past the limit"),
        ("[" + '"a" . ' * 100_000 + "a]\n" + REQUEST, "nested past the limit"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested past the limit"),
        (REQUEST + VARIANT * 300, "at most 16 items"),
        (REQUEST + VARIANT + "engine = { max_model_len = 4 }", "max_model_len is 4"),
        ("bugs = ['padding-writ']\n" + REQUEST, "Did you mean 'padding-write'?"),
        (REQUEST * 2 + "repeats = { request = 0, start = 4, tokens = 5 }", "shorter prompt has 8"),
        (
            "model = 'llama'\ndrafts = { method = 'eagle', tokens = 2 }\n" + REQUEST,
            "no such drafter",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_bad_case_file_is_explained(write, text, message):
    path = write("bad.toml", text)
    with pytest.raises(InputError) as refusal:
        load_case(str(path))
    assert str(refusal.value).startswith(str(path))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda t: t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.strip().encode(),
    ],
)
def test_line_endings_and_byte_order_mark_do_not_change_a_case(write, save):
    text = (shipped.CASES / "graph-masked.toml").read_text().replace("With padding", "Même 隠れ")
    saved = load_case(str(write("my cases/é 1.toml", save(text))))
    assert (saved.name, saved.case) == ("é 1", load_case(str(write("clean.toml", text))).case)


def test_two_files_with_one_name_are_refused(write):
    with pytest.raises(InputError, match="have the same name"):
        load_cases(["eager", str(write("eager.toml", SMALL_CASE))])


def test_maximum_number_of_variants_loads(write):
    assert len(load_case(str(write("many.toml", REQUEST + VARIANT * 16))).case.variants) == 16


def test_oversized_command_line_setting_is_refused():
    with pytest.raises(InputError, match="does not fit in 64 bits"):
        parse_settings(["seed=" + "9" * 5000])


def test_case_can_narrow_the_affected_releases_of_a_bug():
    narrowed, whole = load_case("gdn-partial-group-padded"), load_case("gdn-stale-state")
    assert [bug.name for bug in narrowed.bugs_on("0.19.1")] == ["draftless-state"]
    assert (narrowed.bugs_on("0.20.0"), len(whole.bugs_on("0.20.0"))) == ([], 1)


def test_no_record_matches_on_message_text_and_every_case_needs_a_condition():
    symptoms = [(bug.name, each) for bug in records.all_bugs() for each in bug.symptoms]
    assert [name for name, symptom in symptoms if symptom.message] == []
    assert [file.name for file in shipped_cases() if not file.case.needs] == []


def test_every_record_has_a_case_and_its_fix_is_shipped():
    named = {bug.name for file in shipped_cases() for bug in file.case.bugs}
    assert named == set(shipped.bug_files())
    assert {records.bug(name).fix for name in named} - {None} <= set(shipped.patch_files())
