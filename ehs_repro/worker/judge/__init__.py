"""From a case, its events and its files to a result. It needs no engine."""

from ...virtual_gpu import Role, declare_role

declare_role(__file__, Role.OVERHEAD)
