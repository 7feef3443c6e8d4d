"""The parts of the race checker: vector clocks, and a log of the accesses to each allocation."""
