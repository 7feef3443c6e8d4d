"""Finds and loads test cases, patches, fixes and descriptions of known vLLM bugs.

They either come with ehs-repro or are the user's own files.
"""
