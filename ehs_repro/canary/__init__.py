"""The `canary` command: an HTTP client that tests a running vLLM server.

A row of hidden states depends only on the tokens up to its position. The canary therefore sends a
prompt alone, sends the same tokens again under load, and compares the saved files.
"""
