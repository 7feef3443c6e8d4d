"""Times vLLM and Transformers as each generates 8 tokens from a 60-token prompt.

generation.py runs this script under `ehs-repro exec`. vLLM uses the virtual GPU, and Transformers
uses the CPU.
"""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

# Run the engine in this process, so that `time.process_time` includes the engine's CPU time.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Repeated text has a clear next token, so rounding does not change which token is chosen.
TEXT = "The quick brown fox jumps over the lazy dog near the old stone bridge. " * 5


def timed(generate: Callable[[], list[int]]) -> tuple[float, list[int]]:
    """Return the median CPU seconds of five calls after a warm-up call, and the output tokens."""
    tokens, times = generate(), []
    for _ in range(5):
        started = time.process_time()
        generate()
        times.append(time.process_time() - started)
    return statistics.median(times), tokens


def main(mode: str, report: str) -> None:
    """Write the measurements as JSON to the path `report`. `mode` is "eager" or "graphs"."""
    llm = LLM(MODEL, enforce_eager=mode == "eager", enable_prefix_caching=False)
    prompt = llm.get_tokenizer().encode(TEXT)[:60]
    assert len(prompt) == 60
    sampling = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)

    def by_vllm() -> list[int]:
        (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        return list(output.outputs[0].token_ids)

    def by_transformers() -> list[int]:
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
        return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    vllm_seconds, tokens = timed(by_vllm)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    transformers_seconds, expected = timed(by_transformers)
    measured = {
        "vllm": vllm_seconds,
        "transformers": transformers_seconds,
        "same": tokens == expected,
        "gigabytes": peak,
    }
    Path(report).write_text(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
