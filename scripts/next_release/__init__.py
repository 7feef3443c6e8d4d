"""Runs ehs-repro on a new vLLM release, and reports what broke. See scripts/next-release."""
