"""Groups the marks of a whole corpus on disk, with DuckDB."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from ..errors import NoVerdictError

Columns = dict[str, Any]
"""Arrays of one length, by name."""
Counting = Callable[[str, int, str], AbstractContextManager[Callable[[int], None]]]
"""Given a task, its total and the unit, a way to say how far it has advanced."""

_ROWS_AT_ONCE = 1 << 19
_LEAST_MEGABYTES = 400
_ROWS_A_MEGABYTE = 2_000_000  # DuckDB has to hold one of a fixed number of partitions.


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _counted(parts: Iterable[Columns], advance: Callable[[int], None]) -> Iterator[Columns]:
    for part in parts:
        yield part
        advance(1)


def _batches(parts: Iterable[Columns]) -> Iterator[Columns]:
    batch, rows = [], 0
    for part in parts:
        batch.append(part)
        if (rows := rows + len(part["key"])) >= _ROWS_AT_ONCE:
            yield _joined(batch)
            batch, rows = [], 0
    if rows:
        yield _joined(batch)


class Join:
    """Rows with a `key`. Only the groups that a query picks ever come back into memory."""

    def __init__(self, database: duckdb.DuckDBPyConnection, counting: Counting) -> None:
        self._database, self._counting, self._picked = database, counting, 0

    def pick(self, task: str, files: int, parts: Iterable[Columns], odd_keys: str) -> None:
        """`parts` has one for each file. `odd_keys` is a query of the table `marks`."""
        self._database.execute("DROP TABLE IF EXISTS picked")
        self._picked = 0
        with self._counting(f"Reading {task}", files, "files") as advance:
            rows = self._load(_counted(parts, advance))
        if not rows:
            return
        megabytes = max(_LEAST_MEGABYTES, rows // _ROWS_A_MEGABYTE)
        self._database.execute(f"SET memory_limit = '{megabytes}MB'")
        self._run(f"Comparing {task}", f"CREATE TABLE odd AS {odd_keys}")
        if self._count("odd"):
            query = "CREATE TABLE picked AS FROM marks SEMI JOIN odd USING (key) ORDER BY key"
            self._run(f"Collecting {task}", query)
            self._picked = self._count("picked")
        self._database.execute("DROP TABLE marks; DROP TABLE odd")

    def groups(self) -> Iterator[Columns]:
        """The picked rows of each key."""
        waiting: list[Columns] = []
        query = "FROM picked WHERE rowid >= ? AND rowid < ? ORDER BY rowid"
        for start in range(0, self._picked, _ROWS_AT_ONCE):
            page = self._database.execute(query, [start, start + _ROWS_AT_ONCE]).fetchnumpy()
            ends = np.flatnonzero(np.diff(page["key"])) + 1
            for first, end in zip([0, *ends], [*ends, None], strict=True):
                if waiting and waiting[0]["key"][0] != page["key"][first]:
                    yield _joined(waiting)
                    waiting = []
                waiting.append({name: column[first:end] for name, column in page.items()})
        if waiting:
            yield _joined(waiting)

    def _load(self, parts: Iterable[Columns]) -> int:
        rows = 0
        for batch in _batches(parts):
            self._database.register("batch", batch)
            into = "INSERT INTO marks" if rows else "CREATE TABLE marks AS"
            self._database.execute(f"{into} FROM batch")
            self._database.unregister("batch")
            rows += len(batch["key"])
        return rows

    def _count(self, table: str) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0])

    def _run(self, task: str, query: str) -> None:
        shown = 0
        with self._counting(task, 100, "percent") as advance, ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._database.execute, query)
            try:
                while wait([running], timeout=1).not_done:
                    step = max(int(self._database.query_progress()) - shown, 0)
                    advance(step)
                    shown += step
            except BaseException:
                self._database.interrupt()
                raise
            running.result()


@contextmanager
def joining(folder: Path, counting: Counting) -> Iterator[Join]:
    """`folder` is its own, and is emptied first, as a killed audit leaves it behind."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    settings: dict[str, Any] = {
        "memory_limit": f"{_LEAST_MEGABYTES}MB",
        "temp_directory": str(folder),
        "threads": 2,  # Each needs memory of its own.
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as database:
            database.execute(
                "SET enable_progress_bar = true; SET enable_progress_bar_print = false"
            )
            yield Join(database, counting)
    except duckdb.OperationalError as error:
        raise NoVerdictError(
            f"The files could not be compared in {folder}: {str(error).splitlines()[0]}. "
            "The scan is kept, so make room and run this again."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
