"""Decides whether vLLM behaved correctly in a run, and builds the run's `Result`.

The inputs are the case, the events that observers logged inside vLLM, and the saved files, so no
running engine is needed. The entry points are in `verdict.py`.
"""

from ...virtual_gpu import Role, declare_role

declare_role(__file__, Role.OVERHEAD)
