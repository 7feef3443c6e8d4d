"""The schema of a case's `[connector]` table, which selects vLLM's KV connector."""

from .tables import Table


class CaseConnector(Table):
    """A KV connector to run instead of vLLM's ExampleHiddenStatesConnector."""

    name: str
