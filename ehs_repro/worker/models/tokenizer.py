"""A tokenizer with one word for each token, so that text and token ids say the same."""

from collections.abc import Iterable
from typing import Any

_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def word(token: int) -> str:
    """No word is a part of another."""
    # The server refuses more text than the longest word times its limit, and spaces count.
    return f"t{token}x" if token else "t00000000x"


def text_of(tokens: Iterable[int]) -> str:
    return " ".join(map(word, tokens))


def make_tokenizer(size: int, special: dict[str, tuple[int, str]]) -> Any:
    """`special` has each special token's id and text, under a name such as `image_token`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {token: word(token) for token in range(size)} | dict(special.values())
    inner = Tokenizer(models.WordLevel({text: token for token, text in words.items()}, word(0)))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    named: Any = {name: text for name, (_, text) in special.items()}
    more = {"extra_special_tokens": named} if named else {}
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=_CHAT_TEMPLATE, pad_token=word(0), **more
    )
