"""Builds a case's model, and a reference that is isolated from the code under test."""
