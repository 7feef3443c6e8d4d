"""Runs one full round against a server, or light ones for as long as asked, and reports."""

import os

from ..errors import Exit, InputError, did_you_mean
from ..layer_ids import parse_ids
from ..policy import Expected, Tried, decide
from ..reports import documents
from .columns import COLUMNS
from .monitor import Monitor
from .options import CanaryOptions
from .report import print_canary, sensitivity
from .rounds import Choices
from .scenarios import SCENARIOS
from .server import Server
from .storage import Storage


def _scenarios(options: CanaryOptions) -> list[str]:
    known = [COLUMNS, *(each.name for each in SCENARIOS)]
    for name in options.only or ():
        if name not in known:
            raise InputError(
                f"--only {name}: there is no such scenario.{did_you_mean(name, known)}"
            )
    usual = [
        each.name
        for each in SCENARIOS
        if (options.includes_open if each.is_open else each.is_light or not options.repeats)
    ]
    return options.only or [COLUMNS, *usual]


def _choices(options: CanaryOptions) -> Choices:
    if options.layers is not None and not options.weights:
        raise InputError("--layers needs --weights: only a model can tell what a column holds.")
    layers = None if options.layers is None else sorted(parse_ids([options.layers]))
    if layers and (layers[0] < 0 or len(set(layers)) < len(layers)):
        raise InputError(f"The layer ids {layers} repeat or are negative.")
    return Choices(
        options.model,
        options.weights,
        layers,
        options.max_tokens,
        options.risky,
        _scenarios(options),
    )


def run_canary(url: str, options: CanaryOptions) -> Exit:
    outputs = options.outputs()
    server = Server(url, os.environ.get("VLLM_API_KEY", ""), options.timeout)
    monitor = Monitor(server, Storage(options.states, options.timeout), _choices(options))
    interrupted, refusal = False, None
    try:
        if options.repeats:
            monitor.run_rounds(options.every or 0, options.rounds, options.timeout)
        else:
            monitor.run_once()
    except KeyboardInterrupt:
        interrupted = True
    except InputError as error:  # What was seen until then is still reported.
        monitor.stop_for(refusal := error)
    finally:
        watched = monitor.finish()
    release = watched.release or "unknown"
    tried = [Tried(result, Expected(release)) for result in monitor.results.values()]
    results, status = decide(tried, interrupted)
    if len(results) > bool(refusal) or watched.left_behind:
        print_canary(outputs.console, results, watched)
    json = documents.as_json(release, results, **vars(watched))
    outputs.write_results(release, results, sensitivity(watched), json)
    if refusal:
        raise refusal
    return status
