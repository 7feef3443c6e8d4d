"""Process management in the worker: forking, subprocesses, vLLM's ranks and the event log."""
