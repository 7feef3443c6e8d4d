"""Installing and removing vLLM environments, against a small package index on loopback."""

import functools
import os
import resource
import signal
import subprocess
import sys

import pytest
from packaging.version import Version

from ehs_repro.commands.matrix import _expand
from ehs_repro.errors import InputError
from ehs_repro.installations import (
    NEWEST_TESTED,
    budget,
    environments,
    index,
    index_settings,
    open_installation,
)
from ehs_repro.reports.console import progress

from .helpers import COMMAND, assert_refused, cli, start_cli

PRINT_VERSION = ("--", "-c", "import importlib.metadata as m; print(m.version('vllm'))")


@pytest.mark.engine
def test_a_release_is_installed_once_slim_unless_asked_and_can_be_removed(package_index):
    package_index.add("0.30.0", "0.31.0")
    first, second = (cli("exec", "--vllm", "latest", *PRINT_VERSION) for _ in range(2))
    assert (first.stdout, second.stdout) == ("0.31.0\n", "0.31.0\n")
    assert ("up to 4 GB" in first.stderr, second.stderr) == (True, "")
    assert "ready, slim" in cli("envs").stdout
    assert "use --full" in cli("exec", "--vllm", "0.31.0", "--", "-c", "import ray").stderr
    assert "up to 10 GB" in cli("exec", "--vllm", "0.31.0", "--full", *PRINT_VERSION).stderr
    assert list(environments.path_of("0.31.0").glob("lib/*/site-packages/vllm/*/*.pyc"))
    assert (
        cli("exec", "--vllm", "0.31.0", *PRINT_VERSION).stderr,
        "ready, full" in cli("envs").stdout,
    ) == (
        "",
        True,
    )
    assert "Removed vLLM 0.31.0" in cli("envs", "--remove", "0.31.0").stdout
    assert environments.cached_releases() == []


@pytest.mark.engine
def test_a_release_past_the_newest_tested_runs_with_a_notice(package_index):
    package_index.add("9.0.0")
    finished = cli("exec", "--vllm", "9.0.0", *PRINT_VERSION)
    assert (finished.returncode, "the newest tested" in finished.stderr) == (0, True)


@pytest.mark.engine
def test_two_runs_at_once_share_one_install(package_index):
    package_index.add("0.30.0")
    package_index.stall_installs()
    with start_cli("exec", "--vllm", "0.30.0", *PRINT_VERSION) as first:
        assert package_index.stalled.wait(60)
        with start_cli("exec", "--vllm", "0.30.0", *PRINT_VERSION) as second:
            assert "Waiting for another run" in second.stdout.readline()
            package_index.resume.set()
            assert second.communicate()[0] == "0.30.0\n"
        assert first.communicate()[0].endswith("\n0.30.0\n")


@pytest.mark.engine
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_install_is_never_used(package_index, ending):
    package_index.add("0.30.0")
    package_index.stall_installs()
    with start_cli("exec", "--vllm", "0.30.0", *PRINT_VERSION) as install:
        assert package_index.stalled.wait(60)
        install.send_signal(ending)
        install.communicate(timeout=30)
    assert not environments.is_installed("0.30.0")
    assert environments.cached_releases() == ([] if ending == signal.SIGINT else ["0.30.0"])
    package_index.resume.set()
    assert cli("exec", "--vllm", "0.30.0", *PRINT_VERSION).stdout == "0.30.0\n"


def test_an_install_whose_writes_fail_is_cleaned_up(package_index):
    package_index.add("0.30.0")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
    command = [*COMMAND, "exec", "--vllm", "0.30.0", *PRINT_VERSION]
    finished = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert_refused(finished, "could not be installed")
    assert environments.cached_releases() == []


def test_a_full_disk_is_refused_before_anything_is_installed(package_index, monkeypatch):
    package_index.add("0.30.0")
    monkeypatch.setattr(environments, "free_bytes", lambda: 3 * 10**9)
    with pytest.raises(InputError, match=r"has 3\.0 GB free"):
        budget.DiskBudget(30).check(["0.30.0"])
    assert_refused(cli("matrix", "--vllm", "0.30.0", "--disk-budget", 3), "--disk-budget is 3")
    assert environments.cached_releases() == []


def test_an_environment_in_use_is_not_removed(package_index):
    package_index.add("0.30.0")
    with environments.using("0.30.0", progress):
        assert_refused(cli("envs", "--remove-all"), "in use by another run")
    assert environments.is_installed("0.30.0")


@pytest.mark.engine
def test_disk_budget_evicts_only_environments_that_this_command_installed(package_index):
    package_index.add("0.29.0", "0.30.0", "0.31.0")
    assert cli("exec", "--vllm", "0.29.0", *PRINT_VERSION).returncode == 0
    releases = ("--vllm", "0.29..0.31", "--disk-budget", 4)
    assert cli("matrix", "eager", *releases).returncode == 3
    assert environments.cached_releases() == ["0.29.0", "0.31.0"]


@pytest.mark.engine
def test_a_matrix_names_the_open_cases_that_it_leaves_out(package_index):
    package_index.add("0.30.0")
    assert "not run without --open: abort-last-block" in cli("matrix", "--vllm", "0.30.0").stdout


def test_range_expands_to_the_final_releases_on_the_users_index(package_index):
    package_index.add("0.29.0", "0.30.0", "0.30.1", "0.31.0rc1", "0.31.0", "0.32.0")
    assert _expand([">=0.30,<0.32"]) == ["0.30.0", "0.30.1", "0.31.0"]
    assert _expand(["0.29..0.30"]) == ["0.29.0", "0.30.0", "0.30.1"]
    assert _expand(["0.29..0.30.0"]) == ["0.29.0", "0.30.0"]


def test_a_release_is_installed_on_a_python_that_its_metadata_allows(package_index):
    package_index.add("0.30.0", python=">=3.11,<3.13")
    assert index.python_for(Version("0.30.0")) == ">=3.11,<3.13"


def test_latest_is_refused_if_its_wheel_does_not_fit_this_machine(package_index):
    package_index.add("0.30.0")
    package_index.add("0.31.0", tag="cp38-abi3-manylinux_2_99_x86_64")
    assert_refused(
        cli("exec", "--vllm", "latest", *PRINT_VERSION), "0.31.0 for this machine", "2_99"
    )
    assert _expand(["0.30..0.31"]) == ["0.30.0"]


@pytest.mark.parametrize("status", [401, 403])
def test_index_authentication_error_is_not_mistaken_for_an_empty_index(package_index, status):
    package_index.refusal = status
    assert_refused(cli("exec", "--vllm", "0.30.0", *PRINT_VERSION), str(status), "credentials")


def test_a_local_version_counts_as_its_release(package_index):
    package_index.add("0.21.0", "0.22.0+cu129")
    assert _expand(["0.21..0.22"]) == _expand(["0.21..0.22.0+cu129"]) == ["0.21.0", "0.22.0"]


@pytest.mark.engine
def test_pips_extra_index_url_is_used(package_index, monkeypatch, write):
    package_index.add("0.30.0")
    url = os.environ["UV_DEFAULT_INDEX"]
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    settings = write("pip.conf", f"[global]\nindex-url = {url}/empty\nextra-index-url = {url}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(settings.parent))
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    assert cli("exec", "--vllm", "latest", *PRINT_VERSION).stdout == "0.30.0\n"


def test_pips_certificate_is_passed_to_uv(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("PIP_CERT", "company.pem")
    assert index_settings.uv_variables()["SSL_CERT_FILE"] == "company.pem"


def test_checkout_of_the_already_installed_release_installs_nothing(package_index, write):
    write("tree/vllm/__init__.py", "")
    root = write("tree/PKG-INFO", f"Version: {NEWEST_TESTED}\n").parent
    with open_installation(str(root), None, progress) as installation:
        assert (str(installation.python), environments.cached_releases()) == (sys.executable, [])
