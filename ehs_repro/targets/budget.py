"""Keeps a command that visits many releases within a disk budget."""

from ..errors import InputError
from . import environments
from .environments import GIGABYTE, install_bytes


class DiskBudget:
    """Removes only environments that this command installed, the oldest first."""

    def __init__(self, gigabytes: float, full: bool = False) -> None:
        self.full = full
        self._bytes = gigabytes * GIGABYTE
        self._installed: list[str] = []

    def check(self, releases: list[str]) -> None:
        """Refuse now if even one of the missing environments could never be made."""
        missing = [release for release in releases if not environments.is_installed(release)]
        for release in missing:
            if self._bytes < (needed := install_bytes(release, self.full)):
                raise InputError(
                    f"vLLM {release} needs up to {needed // GIGABYTE} GB, "
                    f"but --disk-budget is {self._bytes / GIGABYTE:g}."
                )
            environments.require_room(release, self.full)

    def make_room_for(self, release: str) -> None:
        if environments.is_installed(release):
            return
        self._installed = [r for r in self._installed if environments.is_installed(r)]
        while self._installed and not self._has_room(release):
            environments.remove(self._installed.pop(0))
            environments.release_downloads()
        self._installed.append(release)

    def _has_room(self, release: str) -> bool:
        used = environments.disk_usage(map(environments.path_of, self._installed))
        return min(self._bytes - used, environments.free_bytes()) >= install_bytes(
            release, self.full
        )
