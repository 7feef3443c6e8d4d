"""Builds a run's `Result` from the decision on its outcome (`Ruling`) and its measurements."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...cases import AUTO
from ...cases.engine import is_quantized_cache
from ...formats.events import CodePathsTaken, Event, RunnerBuilt, SchedulerBuilt, last
from ...formats.protocol import Job, new_result
from ...outcomes import CAUSES
from ...results import CODE_PATH_KEYS, Finding, RequestResult, Result
from ..models.base import Model
from .drafts import oracles_of
from .records import RequestRecord, Run
from .ruling import Ruling


def describe(
    job: Job,
    model: Model | None,
    ruling: Ruling,
    run: Run,
    requests: list[RequestResult],
    events: Sequence[Event],
) -> Result:
    """Return the run's result: its verdict, settings, measurements and findings."""
    fields = _configuration_fields(model, events) | {
        "lacks": ruling.lacks,
        "refused_keys": ruling.refused_keys,
        "missing": ruling.missing,
    }
    if model and job.measures_final_state:
        fields["final_state"] = model.final_state
    if CAUSES[ruling.cause].keeps_observations:
        fields |= _observation_fields(run) | _measurement_fields(requests)
        if (drafts := job.case.real_drafts) and not run.drafter:  # The drafter never ran.
            fields["drafter"] = drafts.architecture
    if ruling.cause != "vllm":
        return new_result(job, ruling.cause, ruling.reason, **fields)
    completions = defaultdict[int | None, list[RequestRecord]](list)
    for record in run.requests:
        completions[record.index].append(record)
    findings = [
        _with_conditions_and_rank(finding, completions[finding.request], run, job.case.ranks > 1)
        for finding in run.findings
    ]
    fields |= _failure_fields(findings, completions, run) | {
        "max_abs_diff": _largest_difference(requests)
    }
    return new_result(job, "vllm", findings[0].message, **fields)


def _configuration_fields(model: Model | None, events: Sequence[Event]) -> dict[str, Any]:
    """Return the result fields for the model's name, reference and quantization.

    If the engine was built, add its attention backend, runner version, block size and eager flag,
    the code paths that it took, and the comparison's tolerance.
    """
    scheduler, runner = last(SchedulerBuilt, events), last(RunnerBuilt, events)
    if model is None:
        return {}
    named: dict[str, Any] = {
        "model": model.name,
        "reference": model.reference,
        "quantization": model.quantization,
    }
    if not (scheduler and runner):
        return named
    taken = [event for event in events if isinstance(event, CodePathsTaken)]
    left_out = [*model.not_exercised]
    if (
        model.case.engine.get("block_size") == AUTO
        and scheduler.max_model_len <= scheduler.block_size
    ):
        left_out.append(f"a second KV cache block, which starts at token {scheduler.block_size}")
    has_quantized_layer = "quantized-cache" in runner.conditions
    if is_quantized_cache(model.case.engine.get("kv_cache_dtype")) and not has_quantized_layer:
        left_out.append("the quantized KV cache, which no layer of the model used")
    taken.append(CodePathsTaken(compiler_passes=[], backends=[], not_exercised=left_out))
    for key in CODE_PATH_KEYS:
        named[key] = sorted({name for event in taken for name in getattr(event, key)})
    return named | {
        "attention_backend": ", ".join(runner.attention_backends) or None,
        "tolerance": model.tolerance or None,
        "runner": runner.runner,
        "block_size": scheduler.block_size,
        "enforce_eager": scheduler.enforce_eager,
    }


def _observation_fields(run: Run) -> dict[str, Any]:
    return {
        "notes": run.notes,
        "edges": sorted(run.conditions | run.settings),
        "steps": run.step,
        "cache": run.cache,
        "oracles": oracles_of(run),
        "drafter": run.drafter,
    }


def _measurement_fields(requests: list[RequestResult]) -> dict[str, Any]:
    fields: dict[str, Any] = {"requests": requests}
    for key in ("raw_abs_diff", "relative_diff"):
        values = [value for request in requests if (value := getattr(request, key)) is not None]
        fields[key] = max(values, default=None)
    return fields


def _with_conditions_and_rank(
    finding: Finding, completions: list[RequestRecord], run: Run, has_ranks: bool
) -> Finding:
    """Return a copy of the finding with the conditions under which it occurred, and its rank.

    The conditions, such as a prefix cache hit, are those of the engine's settings and of
    `completions`, the records of the finding's request. If the finding concerns no single request,
    they are those of the whole run. The rank is set, and put at the start of the message, only if
    the engine has several ranks (`has_ranks`).
    """
    conditions = [record.conditions for record in completions] or [run.conditions]
    rank = completions[0].rank if completions and finding.rank is None else finding.rank
    changes: dict[str, Any] = {"edges": sorted(run.settings.union(*conditions)), "rank": None}
    if has_ranks and rank is not None:
        changes |= {"rank": rank, "message": f"On rank {rank}: {finding.message}"}
    return finding.changed(**changes)


def _failure_fields(
    findings: list[Finding], completions: dict[int | None, list[RequestRecord]], run: Run
) -> dict[str, Any]:
    """Return the `findings`, `mismatch_requests` and `cache` fields of a failed run's result.

    `cache` is a snapshot of which request held which cache blocks, taken for the first affected
    request that has one. `completions` maps a request's index to the records of its completions.
    """
    blamed = [completions[each.request][0] for each in findings if each.request is not None]
    return {
        "findings": findings,
        "mismatch_requests": sorted({record.index for record in blamed}),
        "cache": next((record.cache for record in blamed if record.cache), run.cache),
    }


def _largest_difference(requests: list[RequestResult]) -> float | None:
    """Return the largest absolute error in any request's saved states or output token ids.

    This becomes a failed run's `max_abs_diff`. Return None if some request could not be compared,
    or if no values differ. A run's `max_abs_diff` of 0 therefore always means a pass.
    """
    differences = [request.max_abs_diff for request in requests]
    if None in differences:
        return None
    return max(filter(None, differences), default=None)
