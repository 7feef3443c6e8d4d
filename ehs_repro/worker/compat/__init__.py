"""Every vLLM path, private name and release difference. Each is told by feature."""
