"""The benchmarks that scripts/bench runs. docs/performance.md has their results.

Each benchmark is a function that takes a temporary folder and yields the rows of a table, heading
first. A benchmark that compares timings measures its baseline in the same run, because timings vary
from one run to the next.
"""
