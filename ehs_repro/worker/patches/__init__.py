"""The shipped Python patches, which fix a vLLM bug or inject a fault.

Each file is run, not imported. The first line of a patch's docstring starts with "Fix:" or
"Fault:", and `ehs-repro list --patches` prints it. scripts/write-docs copies the whole docstring to
docs/cases.md, and lists a fault next to each case that the docstring names in backticks.
"""
