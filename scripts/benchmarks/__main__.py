"""The command line of scripts/bench."""

import argparse
import os
import tempfile
from pathlib import Path

from ehs_repro.reports.documents import markdown_table

from . import (
    audit,
    canary,
    canary_beside,
    canary_catches,
    check_sizes,
    deployments,
    diffs,
    disk,
    fast_paths,
    fixes,
    generation,
    hunt,
    mutants,
    serve_lines,
    speed,
    sweeps,
)

BENCHMARKS = {
    "speed": speed.measure,
    "sweeps": sweeps.measure,
    "core": speed.measure_core,
    "gate": speed.measure_gate,
    "fast-paths": fast_paths.measure,
    "start": disk.measure_start,
    "disk": disk.measure_environments,
    "generation": generation.measure,
    "models": deployments.measure_models,
    "ranks": deployments.measure_ranks,
    "races": deployments.measure_races,
    "fixes": fixes.measure,
    "diffs": diffs.measure_cases,
    "diffs-scripts": diffs.measure_scripts,
    "diffs-upstream": diffs.measure_upstream,
    "hunt": hunt.measure,
    "hunt-rate": hunt.measure_rate,
    "mutants": mutants.measure,
    "mutants-upstream": mutants.measure_upstream,
    "renames": mutants.measure_renames,
    "check-sizes": check_sizes.measure,
    "serve-lines": serve_lines.measure,
    "canary": canary.measure,
    "canary-rare": canary.measure_rare_fault,
    "canary-catches": canary_catches.measure,
    "canary-beside": canary_beside.measure,
    "audit": audit.measure_speed,
    "audit-limits": audit.measure_limits,
    "audit-scale": audit.measure_scale,
    "audit-damage": audit.measure_damage,
    "audit-reach": audit.measure_reach,
    "tolerance": audit.measure_tolerance,
}

parser = argparse.ArgumentParser(
    "scripts/bench",
    description="Run one benchmark, and print its results as a Markdown table. "
    "Keep the machine otherwise idle while it runs.",
)
parser.add_argument(
    "benchmark",
    nargs="?",
    choices=BENCHMARKS,
    default="speed",
    help="The benchmark to run (default: speed).",
)
benchmark = BENCHMARKS[parser.parse_args().benchmark]
with tempfile.TemporaryDirectory(prefix="ehs-bench-") as scratch:
    os.environ["TMPDIR"] = scratch
    rows = benchmark(Path(scratch))
    print(markdown_table(next(rows), []), end="", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
