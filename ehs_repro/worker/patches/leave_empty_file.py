"""Fault: create each output file in advance, so that a failed write leaves an empty file.

The case `storage-forbidden` detects this fault.
"""

import os
from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "build_connector_meta")
def reserve_names(build: Any, instance: Any, *args: Any) -> Any:
    metadata = build(instance, *args)
    for path in metadata.new_req_filenames.values():
        os.mknod(path)
    return metadata
