"""Under `exec`: 8 tokens from a 60-token prompt, by vLLM and then by Transformers on the CPU."""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # So that this process's clock sees the engine.

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The quick brown fox jumps over the lazy dog near the old stone bridge. " * 5
)  # No near ties.


def timed(generate: Callable[[], list[int]]) -> tuple[float, list[int]]:
    """The median CPU time of five runs, after one that pays for first calls."""
    tokens, times = generate(), []
    for _ in range(5):
        started = time.process_time()
        generate()
        times.append(time.process_time() - started)
    return statistics.median(times), tokens


def main(mode: str, report: str) -> None:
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

    ours, tokens = timed(by_vllm)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    theirs, expected = timed(by_transformers)
    seen = {"vllm": ours, "transformers": theirs, "same": tokens == expected, "gigabytes": peak}
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
