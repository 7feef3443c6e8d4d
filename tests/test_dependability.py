"""The harness stays reliable when its processes crash, hang, print false results or are killed."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.results import Result
from ehs_repro.runner.workers import Workers
from ehs_repro.virtual_gpu import FAST_PATHS_VARIABLE

from .conftest import Vllm
from .helpers import (
    CRASH_IN_VLLM,
    OLD,
    SMALL_CASE,
    cli,
    descendants,
    is_running,
    read_until,
    stable,
    start_cli,
    wait_for,
)

PASS = Result(case="eager", verdict="pass", max_abs_diff=0).model_dump_json()
KILLED_AFTER_RESULT = """
import os, ehs_repro.worker.run.child as child
answer = child._answer
child._answer = lambda result: (answer(result), os.kill(os.getpid(), 9))
"""
RAISES_IN_VLLM = """
from vllm.v1.core.sched.scheduler import Scheduler
schedule = Scheduler.schedule
Scheduler.schedule = lambda self, *args: schedule(None, *args)
"""
RAISES_IN_HARNESS = """
import ehs_repro.worker.judge.oracle as oracle
oracle.Origin = None
"""


@pytest.mark.parametrize(
    ("code", "verdict", "reason"),
    [
        (CRASH_IN_VLLM, "fail", "signal 11"),
        ("import ctypes; ctypes.string_at(0)", "error", "A fault in a patch"),
        ("import os; os.kill(os.getpid(), 9)", "error", "when memory runs out"),
        ("import os; os._exit(0)", "error", "status 0"),
        ("while True: print('x' * 10**6, end='')", "error", "printing more than 64 MB"),
        ("print('[EHS_REPRO_RESULT] {\"case\":', end='')", "error", "2 result lines"),
        (f"print('[EHS_REPRO_RESULT] {PASS}')", "error", "2 result lines"),
        (f"import os; print('[EHS_REPRO_RESULT] {PASS}'); os._exit(0)", "error", "status 0"),
        (KILLED_AFTER_RESULT, "error", "signal 9"),
        (RAISES_IN_VLLM, "fail", "(at vllm/v1/core/sched/scheduler.py:"),
        (RAISES_IN_HARNESS, "error", "A fault in the harness"),
        ("raise KeyError('oops')", "error", "The patch patch.py raised KeyError"),
    ],
    ids=range(12),
)
def test_broken_worker_never_passes_and_does_not_stop_other_cases(
    old, write, code, verdict, reason
):
    jobs = [old.job("eager", write("patch.py", code)), old.job("max-len-boundary")]
    results = old.run_all(jobs, at_once=1)
    assert (results["eager"].verdict, results["eager"].max_abs_diff) == (verdict, None)
    assert reason in results["eager"].reason
    assert results["max-len-boundary"].verdict == "pass"


def test_hang_fails_and_its_child_processes_are_killed(old, write, tmp_path):
    code = (
        "import subprocess, pathlib\n"
        "sleeper = subprocess.Popen(['sleep', '600'])\n"
        f"pathlib.Path({str(tmp_path / 'pid')!r}).write_text(str(sleeper.pid))\n"
        "sleeper.wait()"
    )
    result = old.run("eager", write("hang.py", code), timeout=8)
    assert (result.verdict, result.findings[0].kind) == ("fail", "hang")
    wait_for(lambda: not is_running((tmp_path / "pid").read_text()), 10)


def test_remaining_cases_run_after_the_fork_server_dies(old, write):
    killer = write("kill.py", "import os; os.kill(os.getppid(), 9)")
    results = old.run_all([old.job("eager", killer), old.job("max-len-boundary")], at_once=1)
    assert [result.verdict for result in results.values()] == ["pass", "pass"]


def test_repeated_runs_agree_under_load_and_any_number_of_jobs(old):
    def run(at_once):
        results = old.run_all([old.job(name) for name in shipped.CORE], at_once)
        return {name: stable(result) for name, result in results.items()}

    first = run(1)
    assert first["graph-current"]["max_abs_diff"] == 10
    for at_once in (2, 4):
        assert run(at_once) == first
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            for at_once in (3, 5):
                assert run(at_once) == first
        finally:
            load.kill()


def test_spawn_and_fork_give_the_same_results(old, tmp_path):
    with Workers(old.workers.installation, tmp_path, isolation="spawn") as workers:
        names = ("graph-current", "max-len-boundary")  # scripts/bench compares every case.
        both = [v.run_all([v.job(name) for name in names]) for v in (old, Vllm(workers))]
    forked, spawned = ({name: stable(r) for name, r in results.items()} for results in both)
    assert forked == spawned


@pytest.mark.engine
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_the_controller(write, tmp_path, ending):
    write("hang.py", f"import time; open({str(tmp_path / 'hung')!r}, 'w'); time.sleep(600)")
    stuck = write("stuck.toml", 'patches = ["hang.py"]\n' + SMALL_CASE)
    report = tmp_path / "report.json"
    with start_cli("run-all", "eager", stuck, "--vllm", OLD, "--json", report) as controller:
        read_until(controller, "eager: pass")
        wait_for((tmp_path / "hung").exists)
        started = descendants(controller.pid)
        controller.send_signal(ending)
        controller.communicate(timeout=30)
    assert len(started) >= 2
    wait_for(lambda: not any(map(is_running, started)), 10)
    if ending != signal.SIGKILL:
        assert controller.returncode == 130
        assert [r["case"] for r in json.loads(report.read_text())["results"]] == ["eager"]


@pytest.mark.engine
def test_closed_stdout_does_not_affect_the_report_or_exit_status(tmp_path):
    report = tmp_path / "report.json"
    with start_cli("run-all", "graph-current", "--vllm", OLD, "--json", report) as controller:
        controller.stdout.close()
    assert controller.returncode == 1
    assert json.loads(report.read_text())["results"][0]["max_abs_diff"] == 10


def test_shell_variables_plugins_and_old_files_do_not_affect_results(old, write, tmp_path):
    """Also check that the worker connects only to loopback and writes nothing in site-packages."""
    write("site/rogue.py", "def activate():\n    return 'no.such.Platform'\n")
    write("site/rogue-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: rogue\nVersion: 1\n")
    write(
        "site/rogue-1.dist-info/entry_points.txt",
        "[vllm.platform_plugins]\nrogue = rogue:activate\n",
    )
    write(
        "site/sitecustomize.py",
        "import os, sys\n"
        "def watch(event, args):\n"
        "    to = args[1] if event in ('socket.connect', 'socket.sendto') else None\n"
        "    if isinstance(to, tuple) and to[0] not in ('127.0.0.1', '::1', 'localhost'):\n"
        "        os._exit(70)\n"
        "    if event == 'open' and 'site-packages' in str(args[0]) and args[2] & 3: os._exit(71)\n"
        "sys.addaudithook(watch)\n",
    )
    existing_file = write("work/01-graph-current/hidden_states/r0.safetensors", "mine")
    stray_env = {"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_PLUGINS": "", "TORCHDYNAMO_DISABLE": "1"}
    finished = cli(
        *("case", "graph-current", "--python", old.workers.installation.python, "--json", "-"),
        *("--work-dir", tmp_path / "work", "--env", f"PYTHONPATH={tmp_path / 'site'}"),
        env=stray_env,
    )
    assert "Ignoring VLLM_PLUGINS, VLLM_USE_V2_MODEL_RUNNER" in finished.stderr
    (result,) = json.loads(finished.stdout)["results"]
    assert stable(Result(**result)) == stable(old.run("graph-current"))
    assert existing_file.read_text() == "mine"


@pytest.mark.engine
def test_importing_vllm_normally_does_not_load_the_virtual_gpu():
    code = (
        "import sys, torch; graph = torch.cuda.CUDAGraph\n"
        "from vllm.platforms import current_platform as platform\n"
        "assert torch.cuda.CUDAGraph is graph\n"
        "assert not [name for name in sys.modules if name.startswith('ehs_repro')]\n"
        "print(type(platform).__module__)"
    )
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=env)
    assert printed.splitlines()[-1].startswith("vllm.platforms.")


def test_a_reader_never_sees_half_a_report(tmp_path):
    from ehs_repro.system.files import write_atomically

    path, versions = tmp_path / "report", [b"a" * 10**6, b"b" * 10**6]
    write_atomically(path, versions[:1])
    writer = threading.Thread(target=lambda: [write_atomically(path, [v]) for v in versions * 40])
    writer.start()
    while writer.is_alive():
        assert path.read_bytes() in versions
    assert list(tmp_path.iterdir()) == [path]


def test_the_results_are_the_same_with_every_fast_path_off(newest, monkeypatch, tmp_path):
    faults = {"graph-current": ["unclamp-padding"], "gdn-partial-group": [], "output-tokens": []}

    def results(vllm):
        jobs = [vllm.job(case, *patches) for case, patches in faults.items()]
        return {name: stable(result) for name, result in vllm.run_all(jobs).items()}

    fast = results(newest)
    monkeypatch.setenv(FAST_PATHS_VARIABLE, "1")
    with Workers(newest.workers.installation, tmp_path) as workers:
        slow = Vllm(workers)
        assert results(slow) == fast
        (asserts_slow_path := tmp_path / "is_slow.py").write_text(
            "import triton.language as tl; assert not hasattr(tl.load, 'slow_path')"
        )
        assert [each.run("eager", asserts_slow_path).verdict for each in (slow, newest)] == [
            "pass",
            "error",
        ]
    assert [fast[case]["verdict"] for case in faults] == ["fail", "pass", "pass"]
