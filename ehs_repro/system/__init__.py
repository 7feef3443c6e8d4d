"""Operating-system helpers for the controller and the workers: files, processes and streams."""
