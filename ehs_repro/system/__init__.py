"""Files, journals and process groups, for controller and worker alike."""
