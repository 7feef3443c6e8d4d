"""A patch that plants many faults, each of which acts only while a file names it."""

import os
import runpy
from pathlib import Path

from ehs_repro.catalog.shipped import patch_files
from ehs_repro.worker import planting

SWITCH = Path(os.environ["FAULT_SWITCH"])
always = planting.around


def only_while_named(fault):
    def around(owner, name, **options):
        def install(wrapper):
            def switched(usual, *args, **kwargs):
                if SWITCH.read_text() != fault:
                    return usual(*args, **kwargs)
                return wrapper(usual, *([None] if is_static else []), *args, **kwargs)

            is_static = isinstance(vars(owner).get(name), staticmethod)
            always(owner, name, **options)(switched)
            if is_static:
                setattr(owner, name, staticmethod(getattr(owner, name)))

        return install

    return around


for fault in os.environ["FAULTS"].split():
    planting.around = only_while_named(Path(fault).stem)
    runpy.run_path(str(patch_files().get(fault, fault)))
planting.around = always
