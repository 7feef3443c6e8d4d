"""Cleaning up the temporary folders of earlier runs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ehs_repro.system.run_folders import new_run_directory

_RUN = "from ehs_repro.system.run_folders import *; print(new_run_directory(None), end='')"


def test_only_old_finished_runs_with_no_work_dir_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def finished():
        return Path(subprocess.check_output([sys.executable, "-c", _RUN], text=True))

    old, recent, reused = finished(), finished(), finished()
    running, chosen = new_run_directory(None), new_run_directory(tmp_path)
    new_run_directory(reused)
    for folder in (old, reused, running, chosen):
        os.utime(folder, (0, 0))
    newest = new_run_directory(None)
    assert {*tmp_path.iterdir()} == {recent, reused, running, chosen, newest}
