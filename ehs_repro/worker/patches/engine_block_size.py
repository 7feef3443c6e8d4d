"""Fault: make the connector use the engine's block size instead of the hidden-state cache's.

The case `hybrid-own-process` detects this fault.
"""

from ehs_repro.worker.planting import connector

connector()._get_cache_block_size = staticmethod(lambda config, *_: config.cache_config.block_size)
