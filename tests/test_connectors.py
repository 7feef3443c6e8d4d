import pytest

from ehs_repro.formats.protocol import Connector

from .helpers import SCRIPTS


def connector(name):
    reader = "my_connectors:read_hidden_states"
    return Connector(module="my_connectors", name=name, reader=reader, import_paths=[str(SCRIPTS)])


def test_a_correct_outside_connector_passes(newest):
    assert newest.run("late-arrival", connector=connector("Pickling")).verdict == "pass"


def test_a_faulty_outside_connector_fails(newest):
    result = newest.run("late-arrival", connector=connector("Rolling"))
    assert "rows 1-19: " in result.findings[1].message
    assert "its own positions 0-18, shifted by +1" in result.findings[1].message


def test_a_connector_that_is_not_there_is_bad_input(newest):
    assert newest.run("eager", connector=connector("Missing")).cause == "bad-input"


@pytest.mark.engine
def test_a_hunt_takes_an_outside_connector(warm_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    options = ("--connector", "my_connectors:Rolling", "--workloads", 1, "--out", tmp_path)
    finished = warm_cli("hunt", *options)
    assert finished.returncode == 1
    assert "--connector my_connectors:Rolling" in finished.stdout
