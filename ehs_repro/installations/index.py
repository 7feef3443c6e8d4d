"""Queries the package index for vLLM's releases, and the Python versions that each supports."""

import functools
import os
import ssl
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ..errors import InputError
from . import index_settings

if TYPE_CHECKING:
    from unearth import Link, PackageFinder

_PYTHONS = range(10, 20)  # Minor versions of Python 3. The worker needs 3.10 or later.
Wheels = dict[Version, list["Link"]]


def parse_release(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion as error:
        raise InputError(
            f"{text!r} is not a release of vLLM. Give a version such as 0.22.0, 'latest', "
            "or the path of a wheel or checkout."
        ) from error


def finder(no_binary: tuple[str, ...] = ()) -> "PackageFinder":
    """Return a package finder that uses the user's indexes, certificate and trusted hosts.

    For the packages named in `no_binary`, it finds only source distributions.
    """
    from unearth import PackageFinder
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    chosen = index_settings.indexes()
    urls = [chosen.main or PackageFinder().sources[0]["url"], *chosen.extra]
    trust = ssl.create_default_context(cafile=index_settings.certificate())
    session: Any = PyPIClient(
        verify=trust, trusted_hosts=index_settings.trusted_hosts(), timeout=60
    )
    session.auth = MultiDomainBasicAuth(prompting=False, index_urls=urls)
    return PackageFinder(session, index_urls=urls, no_binary=no_binary)


def _files() -> Iterator["Link"]:
    """Yield a link to each vLLM file on the configured indexes.

    Each index page is fetched here directly, because unearth's finder only logs an error when an
    index refuses the request.
    """
    from httpx2 import HTTPError
    from unearth import Link, collector

    try:
        asking = finder()
    except (OSError, ValueError) as error:
        raise InputError(
            f"The package index settings (URLs or certificate) for uv or pip cannot be used: "
            f"{error}"
        ) from error
    for source in asking.sources:
        url = f"{source['url'].rstrip('/')}/vllm/"
        page = Link.from_path(os.path.abspath(url)) if "://" not in url else Link(url)  # noqa: PTH100
        try:
            if page.is_file:
                if page.file_path.is_dir():
                    yield from collector.collect_links_from_location(asking.session, page, True)
                continue
            listed = collector.fetch_page(asking.session, page)
        except (collector.LinkCollectError, HTTPError) as error:
            if "(404)" in str(error):
                continue
            hint = (
                " Check its credentials." if "(401)" in str(error) or "(403)" in str(error) else ""
            )
            raise InputError(
                f"The package index at {page.redacted} could not be queried for vLLM: "
                f"{error}.{hint}"
            ) from error
        is_json = "json" in listed.content_type
        yield from (collector.parse_json_response if is_json else collector.parse_html_page)(listed)


def _wheels() -> Wheels:
    found: Wheels = defaultdict(list)
    for link in _files():
        with suppress(InvalidWheelFilename, InvalidVersion):
            found[Version(parse_wheel_filename(link.filename)[1].public)].append(link)
    return found


@functools.cache
def _tags_here(minor: int) -> frozenset[tags.Tag]:
    """Return the wheel tags that Python 3.`minor` accepts on this machine."""
    python, name = (3, minor), f"cp3{minor}"
    return frozenset([*tags.cpython_tags(python, [name]), *tags.compatible_tags(python, name)])


def _pythons(wheels: list["Link"]) -> list[int]:
    """Return the minor Python versions for which one of the wheels installs on this machine."""

    def suits(wheel: "Link", minor: int) -> bool:
        with suppress(InvalidSpecifier):
            if f"3.{minor}.99" not in SpecifierSet(wheel.requires_python or ""):
                return False
        return not parse_wheel_filename(wheel.filename)[3].isdisjoint(_tags_here(minor))

    return [minor for minor in _PYTHONS if any(suits(wheel, minor) for wheel in wheels)]


def _require(release: Version, wheels: Wheels) -> list[int]:
    """Return the minor versions of Python 3 for which the release has a wheel for this machine.

    Raise InputError if there are none.
    """
    own = wheels.get(Version(release.public), [])
    if pythons := _pythons(own):
        return pythons
    platforms = {tag.platform for wheel in own for tag in parse_wheel_filename(wheel.filename)[3]}
    others = f" Its wheels are for {', '.join(sorted(platforms))}." if own else ""
    raise InputError(f"The package index has no wheel of vLLM {release} for this machine.{others}")


def require(releases: list[str]) -> None:
    """Raise InputError if any of the releases has no wheel for this machine."""
    wheels = _wheels() if releases else {}
    for release in releases:
        _require(Version(release), wheels)


def python_for(release: Version) -> str:
    """Return the range of Python versions for a release, in the syntax of uv's `--python`."""
    pythons = _require(release, _wheels())
    # Before 0.7, vLLM's dependencies have no wheels past Python 3.11, whatever vLLM declares.
    last = min(pythons[-1], 11) if release < Version("0.7") else pythons[-1]
    return f">=3.{pythons[0]},<3.{last + 1}"


def _final(wheels: Wheels) -> list[Version]:
    """Return the releases that are neither pre-releases nor yanked, oldest first."""
    offered = [release for release, own in wheels.items() if not all(w.is_yanked for w in own)]
    return sorted(release for release in offered if not release.is_prerelease)


def latest() -> Version:
    """Return the newest final release.

    If this machine cannot install it, raise InputError rather than fall back to an older release.
    """
    if not (final := _final(wheels := _wheels())):
        raise InputError(
            "The package index has no wheel of vLLM. Check the index URL set for uv or pip."
        )
    _require(final[-1], wheels)
    return final[-1]


def resolve(text: str) -> Version:
    return latest() if text == "latest" else parse_release(text)


def releases(specifier: SpecifierSet) -> list[Version]:
    """Return the final releases in a range that this machine can install, oldest first."""
    wheels = _wheels()
    return [release for release in specifier.filter(_final(wheels)) if _pythons(wheels[release])]
