"""Runs that take several engines: a control, every layer id, a race's other order, a fix."""
