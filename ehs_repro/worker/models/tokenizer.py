"""A tokenizer with one word for each token id, so that text and ids convert without loss."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def word(token: int) -> str:
    """Return the text of a token. No token's text is a substring of another's."""
    # The server rejects a prompt with more characters than its token limit times the length of the
    # longest token. Spaces count too, so token 0 gets a long word to leave room for them.
    return f"t{token}x" if token else "t00000000x"


def text_of(tokens: Iterable[int]) -> str:
    return " ".join(map(word, tokens))


def make_tokenizer(size: int, special: dict[str, tuple[int, str]]) -> Any:
    """Return a Transformers tokenizer with `size` tokens.

    `special` maps a name such as `image_token` to that special token's id and text.
    """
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


def set_eos_token(folder: Path, token: int) -> None:
    """Make `token` the EOS token of the tokenizer in `folder`."""
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast.from_pretrained(folder, eos_token=word(token)).save_pretrained(folder)
