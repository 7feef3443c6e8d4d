"""Checks where each request stopped, and the reason that vLLM gave.

These checks need no reference model, so a failure is vLLM's even if the reference is in doubt.
"""

from .records import RequestRecord, Run


def ran_past_stop_token(record: RequestRecord) -> bool:
    """Return True if vLLM kept generating after the request's stop token or EOS token."""
    return record.stop_token in record.output[:-1]


def _allowed_reasons(record: RequestRecord, max_model_len: int) -> list[str]:
    reasons = []
    if record.stop_token in record.output[-1:] or "stop-string" in record.conditions:
        reasons.append("stop")
    if len(record.output) == record.spec.output_length(max_model_len):
        reasons.append("length")
    return reasons


def _problem(record: RequestRecord, max_model_len: int) -> str | None:
    if ran_past_stop_token(record):
        return f"vLLM kept generating after the stop token {record.stop_token}"
    # A tool-call parser gives its own reason. An output of the wrong length is reported elsewhere.
    allowed = [] if record.spec.tools else _allowed_reasons(record, max_model_len)
    if allowed and record.finish_reason not in allowed:
        return f"finish_reason is {record.finish_reason!r}, but should be {allowed[0]!r}"
    is_listed = record.spec.sampling and record.spec.sampling.stop_token_at is not None
    if is_listed and allowed == ["stop"] and record.stop_reason != record.stop_token:
        return f"stop_reason is {record.stop_reason!r}, but should be {record.stop_token}"
    return None


def check_stop(run: Run, record: RequestRecord, max_model_len: int) -> None:
    """Add a finding to `run` if a request ignored its stop token, or misreported why it ended."""
    if not record.finished:
        return
    if problem := _problem(record, max_model_len):
        run.report(record, "wrong-stop", problem)
    elif record.stop_token in record.output:
        run.reach("stop-token", record)
