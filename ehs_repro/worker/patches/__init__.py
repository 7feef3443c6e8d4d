"""The shipped Python patches, which fix a vLLM bug or inject a fault.

Each file is run, not imported. The first line of a patch's docstring starts with "Fix:" or
"Fault:", and says in the imperative what the patch does. `ehs-repro list --patches` prints that
line. scripts/write-docs copies the whole docstring to docs/cases.md, and lists a fault next to each
case that the docstring names in backticks.
"""
