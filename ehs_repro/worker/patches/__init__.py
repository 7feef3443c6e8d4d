"""Shipped fixes and planted faults. Each file is run, not imported."""
