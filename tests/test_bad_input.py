"""Bad input gets one clear message, and files as people save them are read alike."""

import subprocess
import sys
import venv

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.catalog.loading import load_case, load_cases
from ehs_repro.commands.expectations import exit_status
from ehs_repro.errors import InputError

from .helpers import SMALL_CASE, assert_refused, cli

REQUEST = "[[requests]]\nprompt_len = 8\n"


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
        ("[[requests]]\nprompt_len = 30000\n" * 9, "the limit is 262144"),
        (REQUEST * 901, "at most 900 items"),
        ("#" * 2**21, "larger than the limit"),
        (
            "[engine]\nmax_model_len = 65\n" + REQUEST + "[[requests]]\nprompt_len = 80",
            "requests[1].prompt_len is 80, but engine.max_model_len is 65.",
        ),
        ("[engine]\nenforce_eager = 'yes'\n" + REQUEST, "must be true or false"),
        ("[engine]\nnum_gpu_blocks_override = 99999999\n" + REQUEST, "from 1 to 65536"),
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
    ],
    ids=range(25),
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
def test_a_case_file_reads_the_same_however_it_was_saved(write, save):
    text = (shipped.CASES / "graph-masked.toml").read_text().replace("With padding", "Même 隠れ")
    saved = load_case(str(write("my cases/é 1.toml", save(text))))
    assert (saved.name, saved.case) == ("é 1", load_case(str(write("clean.toml", text))).case)


def test_a_case_runs_from_an_awkward_path(newest, write):
    assert newest.run(write("my cases/[red]é 1.toml", SMALL_CASE)).verdict == "pass"


def test_only_requests_are_required(vllm, write):
    assert vllm.run(write("least.toml", REQUEST)).verdict == "pass"


def test_two_files_with_one_name_are_refused(write):
    with pytest.raises(InputError, match="have one name"):
        load_cases(["eager", str(write("eager.toml", SMALL_CASE))])


def test_an_unknown_engine_key_is_bad_input_and_names_the_nearest(newest, write):
    result = newest.run(write("typo.toml", "[engine]\nenforce_eagre = true\n" + REQUEST))
    assert exit_status([result]) == 2
    assert "Did you mean 'enforce_eager'?" in result.reason


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("case eagre", "Did you mean 'eager'?"),
        ("case nowhere.toml", "No such file"),
        ("case eager --patch nope", "no patch named 'nope'"),
        ("case eager --vllm banana", "not a release"),
        ("case eager --vllm 0.22.99", "no wheel of vLLM 0.22.99"),
        ("case eager --vllm ./nowhere", "does not exist"),
        ("case eager --vllm 0.22.0 --python python3", "give only one"),
        ("case eager --python /nowhere/python", "not a program"),
        ("case eager --set enforce_eager", "as in TOML"),
        ("case eager --env NAME", "NAME=VALUE"),
        ("case eager --connector mine", "package.module:name"),
        ("case eager --json .", "is a folder"),
        ("case eager --json - --junit -", "one place"),
        ("matrix --vllm >=banana", "not a range"),
        ("bisect eager --good 0.22.0 --bad 0.22", "both"),
        ("envs --remove 0.0.1", "no environment for 0.0.1"),
        ("exec -- nowhere.py", "no script nowhere.py"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(arguments, phrase):
    assert_refused(cli(*arguments.split()), phrase)


def test_an_interpreter_without_vllm_is_refused(tmp_path):
    venv.create(tmp_path)
    assert_refused(cli("run-all", "--python", tmp_path / "bin/python"), "has no vLLM")


def test_cuda_without_a_gpu_is_refused():
    finished = cli("run-all", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert_refused(finished, "needs an NVIDIA GPU")
    assert len(finished.stderr.splitlines()) == 1


def test_other_systems_are_told_that_vllm_needs_linux():
    code = "import sys, zoneinfo, ehs_repro.cli as cli; sys.platform = 'darwin'; cli.main()"
    command = [sys.executable, "-c", code, "run-all"]
    assert_refused(subprocess.run(command, capture_output=True, text=True), "Linux only")


def test_the_controller_imports_no_heavy_library():
    code = (
        "import pkgutil, sys, importlib, ehs_repro\n"
        "others = {'worker', 'virtual_gpu', 'recompute', '__main__'}\n"
        "for module in pkgutil.walk_packages(ehs_repro.__path__, 'ehs_repro.'):\n"
        "    if not others & {*module.name.split('.')}:\n"
        "        importlib.import_module(module.name)\n"
        "print(sorted({'torch', 'transformers', 'vllm'} & {*sys.modules}), 'numpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] True\n"


def test_list_and_completion_offer_the_cases():
    listed = cli("list").stdout
    assert all(name in listed for name in shipped.case_files())
    asking = {
        "_EHS_REPRO_COMPLETE": "complete_bash",
        "COMP_WORDS": "ehs-repro case graph",
        "COMP_CWORD": "2",
    }
    assert cli(env=asking).stdout.split() == ["graph-current", "graph-masked"]
