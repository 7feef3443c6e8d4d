"""From a case, its events and its files to a result. It needs no engine."""
