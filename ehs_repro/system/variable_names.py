"""The environment variables with which ehs-repro configures the Python processes it starts."""

PATCHES_VARIABLE = "EHS_REPRO_PATCHES"
"""A JSON list of the paths of the patches to apply."""
SCRATCH_VARIABLE = "EHS_REPRO_SCRATCH"
"""The run's temporary folder."""
RACES_VARIABLE = "EHS_REPRO_RACES"
"""The file to which each process appends the stream races that it finds. Empty if disabled."""
