"""Operating-system helpers for all of ehs-repro's processes: files, signals and streams."""
