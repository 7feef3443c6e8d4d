"""Fault: a file is made before it can be written, so a failure leaves an empty one behind."""

import os
from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "build_connector_meta")
def reserve_names(build: Any, own: Any, *args: Any) -> Any:
    metadata = build(own, *args)
    for path in metadata.new_req_filenames.values():
        os.mknod(path)
    return metadata
