"""The entry point of `canary`: validates the options, tests the server and writes the reports."""

import os

from ..errors import Exit, InputError, did_you_mean
from ..layer_ids import parse_ids
from ..policy import Expected, ResultWithExpectation, decide
from ..reports import documents
from .columns import COLUMNS
from .monitor import Monitor
from .options import CanaryOptions
from .report import describe_sensitivity, print_canary
from .rounds import Settings
from .scenarios import SCENARIOS
from .server import Server
from .storage import Storage


def _scenarios(options: CanaryOptions) -> list[str]:
    """Return the names of the scenarios that the options select."""
    known = [COLUMNS, *(each.name for each in SCENARIOS)]
    for name in options.only or ():
        if name not in known:
            raise InputError(
                f"--only {name}: there is no such scenario.{did_you_mean(name, known)}"
            )
    defaults = [
        each.name
        for each in SCENARIOS
        if (options.includes_open if each.is_open else each.is_light or not options.repeats)
    ]
    return options.only or [COLUMNS, *defaults]


def _settings_from(options: CanaryOptions) -> Settings:
    if options.layers is not None and not options.weights:
        raise InputError("--layers needs --weights, from which the layers are recomputed.")
    layers = None if options.layers is None else sorted(parse_ids([options.layers]))
    if layers and (layers[0] < 0 or len(set(layers)) < len(layers)):
        raise InputError(f"--layers has a repeated or negative id: {layers}.")
    return Settings(
        options.model,
        options.weights,
        layers,
        options.max_tokens,
        options.risky,
        _scenarios(options),
    )


def run_canary(url: str, options: CanaryOptions) -> Exit:
    """Test the vLLM server at `url`, write the reports, and return the exit status.

    By default each scenario runs once. With --every or --rounds, a few small scenarios are
    repeated.
    """
    outputs = options.outputs()
    server = Server(url, os.environ.get("VLLM_API_KEY", ""), options.timeout)
    monitor = Monitor(server, Storage(options.states, options.timeout), _settings_from(options))
    interrupted, refusal = False, None
    try:
        if options.repeats:
            monitor.run_rounds(options.every or 0, options.rounds, options.timeout)
        else:
            monitor.run_once()
    except KeyboardInterrupt:
        interrupted = True
    except InputError as error:  # Write the results so far before raising the error.
        monitor.stop_for(refusal := error)
    finally:
        summary = monitor.finish()
    release = summary.release or "unknown"
    with_expectations = [
        ResultWithExpectation(result, Expected(release)) for result in monitor.results.values()
    ]
    results, status = decide(with_expectations, interrupted)
    if len(results) > bool(refusal) or summary.left_behind:
        print_canary(outputs.console, results, summary)
    json = documents.as_json(release, results, **vars(summary))
    outputs.write_results(release, results, describe_sensitivity(summary), json)
    if refusal:
        raise refusal
    return status
