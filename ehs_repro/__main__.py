"""Run the command line as `python -m ehs_repro`."""

from .cli import main

main()
