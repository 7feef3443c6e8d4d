"""Reads the package indexes that the user has configured for uv, or otherwise for pip.

This module imports only the standard library, so that scripts/setup can run uv through it before
anything is installed: `python -I index_settings.py uv pip install ...`.
"""

import configparser
import os
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Indexes:
    """The URLs of the main package index and of any extra indexes."""

    main: str | None = None
    """None means PyPI."""
    extra: list[str] = field(default_factory=list)


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _pip_setting(name: str) -> str:
    """Return a pip setting from its environment variable or pip.conf, or "" if it is not set."""
    settings = configparser.RawConfigParser(strict=False)
    homes = (Path("/etc"), Path.home() / ".pip", _config_home() / "pip", Path(sys.prefix))
    settings.read([*(home / "pip.conf" for home in homes), os.environ.get("PIP_CONFIG_FILE", "")])
    in_files = [settings.get(part, name, fallback="") for part in ("install", "global")]
    return next(
        filter(None, [os.environ.get(f"PIP_{name.upper().replace('-', '_')}"), *in_files]), ""
    )


def _uv_indexes() -> Indexes:
    named = os.environ.get("UV_CONFIG_FILE")
    files = [Path(named)] if named else [_config_home() / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    main = [os.environ.get("UV_DEFAULT_INDEX"), os.environ.get("UV_INDEX_URL")]
    extra = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}".split()
    for file in filter(Path.exists, files):
        whole = tomllib.loads(file.read_text("utf-8"))
        for index in whole.get("index", []):
            if not index.get("explicit"):
                (main if index.get("default") else extra).append(index["url"])
        for settings in (whole.get("pip", {}), whole):
            main.append(settings.get("index-url"))
            extra += settings.get("extra-index-url", [])
    first = next(filter(None, main), None)
    return Indexes(first and _without_name(first), [*map(_without_name, extra)])


def _without_name(index: str) -> str:
    """Return an index's URL, without the `NAME=` prefix that uv allows."""
    name, equals, url = index.partition("=")
    return url if equals and "/" not in name else index


def _pip_indexes() -> Indexes:
    return Indexes(_pip_setting("index-url") or None, _pip_setting("extra-index-url").split())


def indexes() -> Indexes:
    """Return uv's configured indexes, or pip's if uv has none."""
    return own if (own := _uv_indexes()) != Indexes() else _pip_indexes()


def certificate() -> str | None:
    return os.environ.get("SSL_CERT_FILE") or _pip_setting("cert") or None


def trusted_hosts() -> list[str]:
    return (os.environ.get("UV_INSECURE_HOST") or _pip_setting("trusted-host")).split()


def uv_variables() -> dict[str, str]:
    """Return environment variables that pass pip's index settings on to uv.

    uv ignores pip's settings, but that is where most people configure their mirror.
    """
    variables = {"SSL_CERT_FILE": certificate(), "UV_INSECURE_HOST": " ".join(trusted_hosts())}
    if _uv_indexes() == Indexes():
        pips = _pip_indexes()
        variables |= {"UV_DEFAULT_INDEX": pips.main, "UV_INDEX": " ".join(pips.extra)}
        if pips.extra:  # Choose the best version across all indexes, as pip does.
            variables["UV_INDEX_STRATEGY"] = os.environ.get(
                "UV_INDEX_STRATEGY", "unsafe-best-match"
            )
    return {name: value for name, value in variables.items() if value}


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | uv_variables())
