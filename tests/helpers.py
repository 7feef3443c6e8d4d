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
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=900,
    )


def audit(*arguments):
    finished = cli("audit", *arguments, "--json", "-")
    assert finished.stdout, finished.stderr
    return finished, json.loads(finished.stdout)


def start_cli(*arguments, env=None):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    )


def read_until(process, text):
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} was never printed:\n{seen}")


def assert_refused(finished, *phrases):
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
    """A result without its times and paths."""
    paths = {"__all__": {"hidden_states_path"}}
    return result.model_dump(
        exclude={"seconds": True, "log": True, "peak_memory_mb": True, "requests": paths}
    )


def linked_environment(folder):
    """Its Python, and its vLLM, whose files are links, as uv's are to its cache."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,), ours = folder.glob("lib/python*/site-packages"), Path(sysconfig.get_path("purelib"))
    (site / "the-rest.pth").write_text(str(ours))
    shutil.copytree(ours / "vllm", site / "vllm", copy_function=lambda a, b: Path(b).symlink_to(a))
    return folder / "bin/python", site / "vllm"


def with_speculators(folder):
    """Installs it there, and gives the environment in which our own Python finds it."""
    packages = ["speculators==0.9.0", "hs-connectors==0.9.0", "datasets", "pyarrow", "pandas"]
    packages += ["xxhash", "multiprocess", "python-dateutil", "six"]
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([find_uv_bin(), *install, *packages], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def size_fault(name, folder):
    """The path of a patch that plants it."""
    patch = folder / f"{name}.py"
    patch.write_text(f"{(SCRIPTS / 'size_faults.py').read_text()}\n\n{name}()\n")
    return patch
