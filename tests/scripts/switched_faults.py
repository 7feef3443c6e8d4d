"""A patch that injects many faults, so that a test can switch between them on one server.

$FAULTS lists the patches. Each is active only while the file $FAULT_SWITCH contains its name.
"""

import os
import runpy
from pathlib import Path

from ehs_repro.catalog.shipped import patch_files
from ehs_repro.worker import planting
from ehs_repro.worker.compat import storage

SWITCH = Path(os.environ["FAULT_SWITCH"])
original_around = planting.around


def switchable_around(fault):
    """Return a version of `around` whose wrappers run only while `fault` is switched on."""

    def around(owner, name, **options):
        def install(wrapper):
            def switched(original, *args, **kwargs):
                if SWITCH.read_text() != fault:
                    return original(*args, **kwargs)
                return wrapper(original, *([None] if is_static else []), *args, **kwargs)

            is_static = isinstance(vars(owner).get(name), staticmethod)
            original_around(owner, name, **options)(switched)
            if is_static:
                setattr(owner, name, staticmethod(getattr(owner, name)))

        return install

    return around


for fault in os.environ["FAULTS"].split():
    planting.around = storage.around = switchable_around(Path(fault).stem)
    runpy.run_path(str(patch_files().get(fault, fault)))
planting.around = storage.around = original_around
