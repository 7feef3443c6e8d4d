"""Keeps a command that visits many releases within a disk budget."""

from ..errors import InputError
from . import environments
from .environments import GIGABYTE, INSTALL_BYTES


class DiskBudget:
    """Removes only environments that this command installed, the oldest first."""

    def __init__(self, gigabytes: float) -> None:
        self._bytes = gigabytes * GIGABYTE
        self._installed: list[str] = []

    def check(self, releases: list[str]) -> None:
        """Refuse now if even one of the missing environments could never be made."""
        missing = [release for release in releases if not environments.is_installed(release)]
        if missing and self._bytes < INSTALL_BYTES:
            raise InputError(
                f"vLLM {missing[0]} needs up to {INSTALL_BYTES // GIGABYTE} GB, "
                f"but --disk-budget is {self._bytes / GIGABYTE:g}."
            )
        if missing:
            environments.require_room(missing[0])

    def make_room_for(self, release: str) -> None:
        if environments.is_installed(release):
            return
        self._installed = [r for r in self._installed if environments.is_installed(r)]
        while self._installed and not self._has_room():
            environments.remove(self._installed.pop(0))
            environments.release_downloads()
        self._installed.append(release)

    def _has_room(self) -> bool:
        used = environments.disk_usage(map(environments.path_of, self._installed))
        return min(self._bytes - used, environments.free_bytes()) >= INSTALL_BYTES
