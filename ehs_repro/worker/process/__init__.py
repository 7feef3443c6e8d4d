"""The worker's processes: the fork server, subprocesses, vLLM's ranks and the event log."""
