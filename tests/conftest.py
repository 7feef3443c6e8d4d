"""Shared fixtures, and the hooks that select and mark tests."""

import contextlib
import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from ehs_repro.catalog.loading import find_patch, load_case
from ehs_repro.cli import main
from ehs_repro.followups.pool import run_jobs
from ehs_repro.formats.protocol import Job
from ehs_repro.installations import NEWEST_TESTED, environments, open_installation
from ehs_repro.policy import ResultWithExpectation, with_final_verdict
from ehs_repro.reports.console import progress
from ehs_repro.runner.workers import Workers
from ehs_repro.session.expectations import expected_of
from ehs_repro.virtual_gpu import has_kernel_libraries, is_active

from .helpers import OLD
from .package_index import PackageIndex

gc.set_threshold(100_000)  # Each full collection rescans all of torch and Transformers.
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def is_deselected_as_a_whole(path, config):
    """Return True if `-m` excludes the marker that a file gives all its tests.

    Some of those files take seconds to import, which the quick tier need not pay.
    """
    marker = re.search(r"^pytestmark = pytest\.mark\.(\w+)$", path.read_text(), re.MULTILINE)
    return bool(marker) and f"not {marker[1]}" in config.option.markexpr.split(" and ")


def pytest_ignore_collect(collection_path, config):
    """Collect only tests/virtual_gpu with --virtual-gpu, and only the other tests without it.

    The files named test_library_* need the kernel libraries of an H100 or a B200, and the others
    assume an L40S.
    """
    if not collection_path.name.startswith("test_"):
        return None
    if "virtual_gpu" not in collection_path.parts[-2:]:
        return is_active() or is_deselected_as_a_whole(collection_path, config) or None
    needs_libraries = collection_path.name.startswith("test_library_")
    return not is_active() or needs_libraries != has_kernel_libraries() or None


def pytest_collection_modifyitems(items):
    """Add the `engine` marker to every test that uses a real vLLM fixture."""
    for item in items:
        if {"newest", "old", "vllm"} & {*item.fixturenames}:
            item.add_marker("engine")


@pytest.fixture(scope="session", autouse=True)
def short_tmpdir():
    """Point TMPDIR at a new folder, and unset the variables that change the printed output.

    The folder's path must be short, because vLLM creates Unix sockets in it.
    """
    folder = tempfile.mkdtemp(prefix="ehs-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        for name in ("EHS_REPRO_TRACE", "FORCE_COLOR", "COLUMNS"):
            patch.delenv(name, raising=False)
        yield
    shutil.rmtree(folder, ignore_errors=True)


class Vllm:
    """Runs any number of cases on one vLLM release, which is imported only once."""

    def __init__(self, workers):
        self.workers = workers
        self.version = workers.installation.version

    def job(self, case, *patches, own_patches=True, **fields):
        """Return a job for a case name or file, with extra patches given by name or path.

        `own_patches=False` leaves out the patches that the case file itself lists.
        """
        file = load_case(str(case))
        paths = (file.patches if own_patches else []) + [find_patch(str(p)) for p in patches]
        directory = f"{tempfile.mkdtemp(dir=self.workers.directory)}/case"
        paths = [str(path) for path in paths]
        return Job(
            name=file.name,
            case=file.case,
            directory=directory,
            patches=paths,
            every_id=file.every_id,
            **fields,
        )

    def run_all(self, jobs, at_once=2, timeout=300):
        """Run the jobs, `at_once` at a time, and return the results by case name."""
        return {o.result.case: o.result for o in run_jobs(self.workers, jobs, at_once, timeout)}

    def run(self, case, *patches, timeout=300, **options):
        (result,) = self.run_all([self.job(case, *patches, **options)], timeout=timeout).values()
        return result

    def judged(self, case, result, expect_known=True):
        """Return the result with its final verdict, given the bugs recorded for this release."""
        return with_final_verdict(
            ResultWithExpectation(
                result, expected_of(load_case(str(case)), self.version, expect_known)
            )
        )


def _open_vllm(release, factory):
    with (
        open_installation(release, None, progress) as installation,
        Workers(installation, factory.mktemp("cases")) as workers,
    ):
        yield Vllm(workers)


@pytest.fixture(scope="session")
def newest(tmp_path_factory):
    """The newest tested vLLM release, which is installed in this environment."""
    yield from _open_vllm(None, tmp_path_factory)


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The old vLLM release (`OLD`), which has many of the recorded bugs."""
    yield from _open_vllm(OLD, tmp_path_factory)


@pytest.fixture(params=["old", "newest"])
def vllm(request):
    """The old and the newest release in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def warm_cli(request, monkeypatch, capsys):
    """A faster `cli`, which runs the command in this process and forks an already imported vLLM."""

    def workers(installation, directory, *options):
        if (name := {OLD: "old", NEWEST_TESTED: "newest"}.get(installation.version)) is None:
            return Workers(installation, directory, *options)
        imported = request.getfixturevalue(name).workers
        monkeypatch.setattr(imported, "directory", directory)
        return contextlib.nullcontext(imported)

    def run(*arguments):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exited:
            patch.setattr("ehs_repro.session.Workers", workers)
            patch.setattr("signal.signal", lambda *args: None)
            patch.setattr("sys.argv", ["ehs-repro", *map(str, arguments)])
            main()
        return subprocess.CompletedProcess(arguments, exited.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def audit_in_process(warm_cli, tmp_path, monkeypatch):
    """A function that runs `audit` and returns (exit status, files to regenerate, JSON report).

    The command's standard error is added to the report under the key "stderr".
    """
    from ehs_repro.audit import pools
    from ehs_repro.saved_files.scan import scan_file

    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path / "cache"))
    # Scan in this process. Starting a process pool for every audit would take minutes in total.
    monkeypatch.setattr(
        pools, "scan_locally", lambda paths, quick, workers: (scan_file(p, quick) for p in paths)
    )

    def run(*options, folder="corpus"):
        reports = ("--json", "-", "--regenerate", tmp_path / "list")
        finished = warm_cli("audit", *reports, *options, tmp_path / folder)
        assert finished.stdout, finished.stderr
        listed = [*map(Path, (tmp_path / "list").read_text().splitlines())]
        return (
            finished.returncode,
            listed,
            json.loads(finished.stdout) | {"stderr": finished.stderr},
        )

    return run


@pytest.fixture
def write(tmp_path):
    """A function that writes text or bytes to a file under `tmp_path` and returns its path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture
def package_index(tmp_path_factory, monkeypatch):
    """A local package index that uv uses by default, with an empty cache of vLLM environments."""
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path_factory.mktemp("cache")))
    with PackageIndex(tmp_path_factory.mktemp("index")) as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()


@pytest.fixture
def releases(old, newest, package_index):
    """Make three releases available: the two real ones, and a 0.30.0 that fails to import."""
    package_index.add(OLD, "0.30.0", NEWEST_TESTED)
    for real in (old, newest):
        python = environments.path_of(real.version) / "bin/python"
        python.parent.mkdir(parents=True)
        python.write_text(
            f'#!/bin/sh\nexec {shlex.quote(str(real.workers.installation.python))} "$@"\n'
        )
        python.chmod(0o755)
        (python.parents[1] / "ehs-repro-complete").touch()


@pytest.fixture
def edited_vllm(tmp_path):
    """A function that makes a checkout of the newest vLLM, with `{old: new}` text replacements."""

    def edited(replacements=None):
        (installed,) = find_spec("vllm").submodule_search_locations
        shutil.copytree(installed, tmp_path / "checkout/vllm", copy_function=os.symlink)
        for link in (tmp_path / "checkout").rglob("*.py") if replacements else ():
            before = after = link.read_text()
            for old, new in replacements.items():
                after = after.replace(old, new)
            if after != before:
                link.unlink()
                link.write_text(after)
        return tmp_path / "checkout"

    return edited


@pytest.fixture
def qwen(tmp_path_factory):
    """A folder with a Qwen3 config and no weights, which represents a user's model."""
    import transformers  # Imported late, to keep `scripts/test --quick` fast.

    folder = tmp_path_factory.mktemp("qwen")
    transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
    return folder
