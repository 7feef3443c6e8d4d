"""The judge, which computes a result from a case, its recorded events and its saved files.

The judge needs no running engine. Its entry points are in `verdict.py`.
"""

from ...virtual_gpu import Role, declare_role

declare_role(__file__, Role.OVERHEAD)
