"""The environment variables through which the controller speaks to a new interpreter."""

PATCHES_VARIABLE = "EHS_REPRO_PATCHES"
SCRATCH_VARIABLE = "EHS_REPRO_SCRATCH"
RACES_VARIABLE = "EHS_REPRO_RACES"
"""The file that each process adds its races to."""
