"""The environment variables through which the controller speaks to a new interpreter."""

DEVICE_VARIABLE = "EHS_REPRO_DEVICE"
PATCHES_VARIABLE = "EHS_REPRO_PATCHES"
