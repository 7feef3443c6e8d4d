"""Testing a third-party connector, using the examples in scripts/my_connectors.py."""

import pytest

from ehs_repro.formats.protocol import Connector

from .helpers import SCRIPTS


def connector(name):
    reader = "my_connectors:read_hidden_states"
    return Connector(module="my_connectors", name=name, reader=reader, import_paths=[str(SCRIPTS)])


def test_correct_third_party_connector_passes(newest):
    assert newest.run("late-arrival", connector=connector("Pickling")).verdict == "pass"


def test_faulty_third_party_connector_fails(newest):
    result = newest.run("late-arrival", connector=connector("Rolling"))
    assert "rows 1-19: " in result.findings[1].message
    assert "its own positions 0-18, shifted by +1" in result.findings[1].message


def test_missing_connector_class_is_bad_input(newest):
    assert newest.run("eager", connector=connector("Missing")).cause == "bad-input"


@pytest.mark.engine
def test_hunt_accepts_a_third_party_connector(warm_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    options = ("--connector", "my_connectors:Rolling", "--workloads", 1, "--out", tmp_path)
    finished = warm_cli("hunt", *options)
    assert finished.returncode == 1
    assert "--connector my_connectors:Rolling" in finished.stdout
