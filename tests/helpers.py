"""Constants and functions that the tests and the benchmarks share."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from uv import find_uv_bin

OLD = "0.22.0"
ROOT = Path(__file__).parents[1]
SCRIPTS = Path(__file__).parent / "scripts"
RELEASED = Path(__file__).parent / "released"
COMMAND = [sys.executable, "-m", "ehs_repro"]
SECRET = "hf_MarkerSecret0123"
REQUEST = "[[requests]]\nprompt_len = 8\n"
SMALL_CASE = "[engine]\nenforce_eager = true\n\n[[requests]]\nprompt_len = 20\n"
CRASH_IN_VLLM = """
from vllm.v1.core.sched.scheduler import Scheduler
from ehs_repro.worker.planting import around

source = Scheduler.schedule.__code__.co_filename
crash = compile("import ctypes; ctypes.string_at(0)", source, "exec")
around(Scheduler, "update_from_output")(lambda *arguments: exec(crash))
"""


def cli(*arguments, env=None):
    """Run `ehs-repro` in a subprocess, and return the completed process."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=900,
    )


def audit(*arguments):
    """Run `ehs-repro audit`, and return the completed process and the JSON report."""
    finished = cli("audit", *arguments, "--json", "-")
    assert finished.stdout, finished.stderr
    return finished, json.loads(finished.stdout)


def start_cli(*arguments, env=None):
    """Start `ehs-repro` in the background, with stderr merged into its stdout pipe."""
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    )


def read_until(process, text):
    """Return the process's output up to and including the first line that contains `text`."""
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} was never printed:\n{seen}")


def assert_refused(finished, *phrases):
    """Assert exit status 2, no traceback, and one error line that contains every phrase."""
    errors = [line for line in finished.stderr.splitlines() if line.startswith("error: ")]
    assert (finished.returncode, len(errors)) == (2, 1), finished.stderr
    assert "Traceback" not in finished.stderr
    for phrase in phrases:
        assert phrase in errors[0]


def assert_no_secret(finished, folder):
    assert SECRET not in finished.stdout + finished.stderr
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def stable(result):
    """Return a result as a dict, without the times, paths and memory use that vary between runs."""
    paths = {"__all__": {"hidden_states_path"}}
    return result.model_dump(
        exclude={"seconds": True, "log": True, "peak_memory_mb": True, "requests": paths}
    )


def linked_environment(folder):
    """Create a virtual environment, and return the paths of its Python and its vLLM package.

    The vLLM files are links to this environment's files, just as uv links files to its cache.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,), our_site = (
        folder.glob("lib/python*/site-packages"),
        Path(sysconfig.get_path("purelib")),
    )
    (site / "the-rest.pth").write_text(str(our_site))
    shutil.copytree(
        our_site / "vllm", site / "vllm", copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    return folder / "bin/python", site / "vllm"


def with_speculators(folder):
    """Install speculators into `folder`, and return the environment variables to import it."""
    packages = ["speculators==0.9.0", "hs-connectors==0.9.0", "datasets", "pyarrow", "pandas"]
    packages += ["xxhash", "multiprocess", "python-dateutil", "six"]
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([find_uv_bin(), *install, *packages], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def size_fault(name, folder):
    """Write a patch that injects the named fault from size_faults.py, and return its path."""
    patch = folder / f"{name}.py"
    patch.write_text(f"{(SCRIPTS / 'size_faults.py').read_text()}\n\n{name}()\n")
    return patch
