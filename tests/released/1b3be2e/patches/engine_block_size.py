"""Fault: the connector takes the engine's block size for that of its own cache group."""

from ehs_repro.worker.planting import connector

connector()._get_cache_block_size = staticmethod(lambda config, *_: config.cache_config.block_size)
