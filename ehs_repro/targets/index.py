"""Which releases of vLLM the package index has."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ..errors import InputError
from .uv import UvError, run_uv


def parse_release(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise InputError(
            f"{text!r} is not a release such as 0.22.0, nor 'latest', a wheel or a checkout."
        ) from error


def python_for(release: Version) -> str:
    """The Pythons that this release has wheels for, as uv's --python reads them."""
    return ">=3.10,<3.12" if release < Version("0.7") else ">=3.10,<3.14"


def newest_matching(specifier: str) -> Version | None:
    """uv has no command that lists versions, but its resolver honours every index setting."""
    options = ["--no-deps", "--no-header", "--only-binary", ":all:", "--python-version", "3.11"]
    try:
        pinned = run_uv("pip", "compile", "-", *options, stdin=f"vllm{specifier}")
    except UvError as error:
        if "No solution found" in str(error):
            return None
        raise InputError(f"The package index could not be asked for vLLM: {error}") from error
    found = re.search(r"^vllm==(\S+)", pinned, re.MULTILINE)
    return Version(found[1]) if found else None


def latest() -> str:
    if release := newest_matching(""):
        return str(release)
    raise InputError("The package index has no vLLM wheel for this machine.")


def resolve(text: str) -> Version:
    return parse_release(latest() if text == "latest" else text)


def require(release: str) -> None:
    if newest_matching(f"=={release}") is None:
        raise InputError(f"The package index has no wheel of vLLM {release} for this machine.")


def releases(specifier: SpecifierSet) -> list[Version]:
    """The final releases in a range, oldest first."""
    found: list[Version] = []
    bounded = specifier
    while release := newest_matching(str(bounded)):
        found.append(release)
        bounded = specifier & f"<{release}"
    return [release for release in reversed(found) if not release.is_prerelease]
