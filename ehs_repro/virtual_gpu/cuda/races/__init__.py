"""The race checker's internals: vector clocks, and a log of the accesses to each allocation."""
