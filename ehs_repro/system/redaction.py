"""Keeps API keys, tokens and passwords out of everything that the harness prints or saves.

Each source of user input (the command line, the environment, a config or case file) is passed to a
`remember_*` function, which recognises secrets by their names. All output passes through `redact`.
The values passed to vLLM and to the Hugging Face Hub are not changed.
"""

import difflib
import functools
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Mapping, Sequence
from contextlib import suppress

HIDDEN = "HIDDEN"

_NAME_ENDINGS = ("key", "token", "secret", "password", "passwd", "credentials", "authorization")
_VLLM_FLAGS = ("apikey", "hftoken")
_SHORTEST_ABBREVIATION = 3
_MISSPELLING_SIMILARITY = 0.8
_URL_CREDENTIALS = re.compile(r"(?:://|^(?=[^/\s]*:))(?:([^/\s:@]*):)?([^/\s]+)@")
_JSON_TEXT_FIELD = re.compile(r"""\b([\w-]{1,64})["']?\s*[:=]\s*["']([^"']{1,4096})""")
_SHORTEST_UNIQUE, _SHORTEST_UNIQUE_WORD = 8, 11

_patterns: dict[str, re.Pattern[str]] = {}
"""A pattern for each spelling of each secret. Group 1 is the preceding text, which is kept."""


@functools.cache
def _is_secret_name(name: str) -> bool:
    """Return True if a flag or key with this name is likely to hold a secret.

    Abbreviations and misspellings of vLLM's --api-key and --hf-token count too.
    """
    letters = re.sub("[^a-z]", "", name.lower())
    is_abbreviation = len(letters) >= _SHORTEST_ABBREVIATION and any(
        flag.startswith(letters) for flag in _VLLM_FLAGS
    )
    is_misspelt = difflib.get_close_matches(letters[:40], _VLLM_FLAGS, 1, _MISSPELLING_SIMILARITY)
    return letters.endswith(_NAME_ENDINGS) or is_abbreviation or bool(is_misspelt)


def _may_be_ordinary_text(value: str) -> bool:
    """Return True if the value is so short that it could also occur in unrelated text.

    That means fewer than 8 characters, or fewer than 11 if all of them are letters.
    """
    return len(value) < (_SHORTEST_UNIQUE_WORD if value.isalpha() else _SHORTEST_UNIQUE)


def remember(secret: str, after: str = "") -> None:
    """Register a secret, so that `redact` hides it from now on.

    A short value such as "test" is hidden only directly after a word such as "key", "token" or
    "password", or after the text in `after`. Replacing it everywhere would corrupt paths and JSON
    keys.
    """
    if not (secret := secret.strip()) or secret == HIDDEN:
        return
    names = "|".join([*_NAME_ENDINGS, "bearer", HIDDEN, *filter(None, [re.escape(after)])])
    quoted = shlex.quote(f" {secret}")[2:-1]
    for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quoted):
        pattern = f"(){re.escape(spelling)}"
        if _may_be_ordinary_text(secret):
            pattern = rf"""((?i:{names})[\\"' =:,\[]{{1,8}}){re.escape(spelling)}(?!\w)"""
        _patterns[spelling] = re.compile(pattern)


def remember_settings(value: object, name: str = "") -> None:
    """Register the secrets in a setting, so that `redact` hides them.

    `value` may be a dict, a list, JSON text or a plain string, and `name` is its key or flag. A
    string is a secret if its name suggests one, such as `api_key`. So are the credentials in a URL.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            remember_settings(item, str(key))
    elif isinstance(value, list):
        for item in value:
            remember_settings(item, name)
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        # Search with a regular expression first, because the JSON may be malformed and an error
        # message may still quote it.
        for key, text in _JSON_TEXT_FIELD.findall(value):
            remember_settings(text, key)
        with suppress(ValueError, RecursionError):
            remember_settings(json.loads(value))
    elif isinstance(value, str):
        if _is_secret_name(name) and not os.path.exists(value):
            # The path of an existing file, such as a TLS key file, is not itself a secret.
            remember(value, name)
        for user, password in _URL_CREDENTIALS.findall(value) if "@" in value else ():
            remember(password, user)
            remember(urllib.parse.unquote(password), user)


def remember_arguments(words: Sequence[str]) -> None:
    """Register the secrets in a command line, so that `redact` hides them.

    The forms `--flag VALUE...`, `--flag=VALUE` and `NAME=VALUE` are recognised.
    """
    flag = ""
    for word in words:
        value = word
        if word.startswith("--"):
            flag, _, value = word.partition("=")
        elif re.fullmatch(r"-[a-zA-Z]{1,4}", word):
            flag = value = ""
        remember_settings(value, flag)
        # vLLM's --api-key takes several values. For any other flag, only the first value can be a
        # secret.
        if value and not flag.startswith("--api"):
            flag = ""
        name, equals, assigned = value.partition("=")
        if equals:
            remember_settings(assigned.strip("\"' "), name)


def remember_yaml(text: str) -> None:
    """Register the secrets in a YAML config file's text, so that `redact` hides them.

    This also works on invalid YAML, whose lines a syntax error's message may quote.
    """
    import yaml

    for name, value in re.findall(r"^\s*([\w-]+)\s*[:=]\s*(\S+)", text, re.MULTILINE):
        remember_settings(value.strip("\"'[],") if value != "-" else "", name)
    with suppress(yaml.YAMLError, RecursionError):
        # BaseLoader keeps every scalar as a string, so that numeric secrets are found too.
        remember_settings(yaml.load(text, yaml.BaseLoader))


def remember_environment() -> None:
    """Register the secrets in environment variables, so that `redact` hides them.

    Values of fewer than 8 characters (11 if all are letters) are skipped, because they may be
    ordinary text and the user did not pass them to ehs-repro.
    """
    remember_settings({k: v for k, v in os.environ.items() if not _may_be_ordinary_text(v)})


def redact(text: str) -> str:
    """Return the text with every remembered secret replaced by HIDDEN."""
    # Replace the longest secret first, because one secret may contain another.
    present = sorted((each for each in [*_patterns] if each in text), key=len, reverse=True)
    # Make several passes, because a short secret in a list is recognised only after the secret
    # before it has been hidden.
    for spelling in present * len(present):
        text = _patterns[spelling].sub(rf"\1{HIDDEN}", text)
    return text
