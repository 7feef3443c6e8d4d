"""Gives a test model's tokenizer the special tokens that vLLM's output parsers look for.

A tool-call or reasoning parser refuses a tokenizer that lacks its markers, such as `<think>`.
"""

import functools
import re
from pathlib import Path

import vllm

_PACKAGES = ("parser", "reasoning", "tool_parsers")
_MARKER = re.compile(r'"(<[^"\s\\()*+?]{1,40}>|\[/?[A-Z_]{2,30}\])"')


@functools.cache
def _markers() -> list[str]:
    """Return the string literals in the parsers' source that look like special tokens."""
    root = Path(vllm.__file__).parent
    files = (file for package in _PACKAGES for file in (root / package).rglob("*.py"))
    return sorted({each for file in files for each in _MARKER.findall(file.read_text("utf-8"))})


def add_parser_tokens(folder: Path) -> None:
    """Add the markers to the tokenizer in `folder`, with ids that the model never generates."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_markers())
    tokenizer.save(path)
