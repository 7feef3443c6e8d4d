"""Groups the row hashes of all audited files with DuckDB, which spills to disk to limit memory."""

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
"""A table in memory: NumPy arrays of equal length, by column name."""
Counting = Callable[[str, int, str], AbstractContextManager[Callable[[int], None]]]
"""Opens a progress display, given a label, a total and a unit. It yields an `advance` function."""

_ROWS_AT_ONCE = 1 << 19
_MIN_MEGABYTES = 400
# DuckDB splits the rows into a fixed number of partitions and must hold one of them in memory, so
# its memory limit has to grow with the number of rows.
_ROWS_PER_MEGABYTE = 2_000_000


def _concatenate(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _with_progress(parts: Iterable[Columns], advance: Callable[[int], None]) -> Iterator[Columns]:
    """Yield each table in `parts`, and call `advance(1)` after each to report progress."""
    for part in parts:
        yield part
        advance(1)


def _batches(parts: Iterable[Columns]) -> Iterator[Columns]:
    """Concatenate small tables into ones of at least `_ROWS_AT_ONCE` rows, except the last."""
    batch, rows = [], 0
    for part in parts:
        batch.append(part)
        if (rows := rows + len(part["key"])) >= _ROWS_AT_ONCE:
            yield _concatenate(batch)
            batch, rows = [], 0
    if rows:
        yield _concatenate(batch)


class Join:
    """Groups a table that is too large for memory by its `key` column.

    Call `pick` to load the table and select keys, then `groups` to read the rows of those keys. The
    other rows never come back into memory.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, counting: Counting) -> None:
        self._database, self._counting, self._picked = database, counting, 0

    def pick(self, task: str, files: int, parts: Iterable[Columns], keys_query: str) -> None:
        """Load `parts` into the table `fingerprints`, and keep the rows of the selected keys.

        `parts` yields one table for each of `files` files. `keys_query` is SQL that selects keys
        from `fingerprints`. `task` names the data in the progress display.
        """
        self._database.execute("DROP TABLE IF EXISTS picked")
        self._picked = 0
        with self._counting(f"Reading {task}", files, "files") as advance:
            rows = self._load(_with_progress(parts, advance))
        if not rows:
            return
        megabytes = max(_MIN_MEGABYTES, rows // _ROWS_PER_MEGABYTE)
        self._database.execute(f"SET memory_limit = '{megabytes}MB'")
        self._run(f"Comparing {task}", f"CREATE TABLE odd AS {keys_query}")
        if self._count("odd"):
            query = (
                "CREATE TABLE picked AS FROM fingerprints SEMI JOIN odd USING (key) ORDER BY key"
            )
            self._run(f"Collecting {task}", query)
            self._picked = self._count("picked")
        self._database.execute("DROP TABLE fingerprints; DROP TABLE odd")

    def groups(self) -> Iterator[Columns]:
        """Yield one table for each value of the `key` column that the last `pick()` selected."""
        waiting: list[Columns] = []
        query = "FROM picked WHERE rowid >= ? AND rowid < ? ORDER BY rowid"
        for start in range(0, self._picked, _ROWS_AT_ONCE):
            chunk = self._database.execute(query, [start, start + _ROWS_AT_ONCE]).fetchnumpy()
            ends = np.flatnonzero(np.diff(chunk["key"])) + 1
            for first, end in zip([0, *ends], [*ends, None], strict=True):
                if waiting and waiting[0]["key"][0] != chunk["key"][first]:
                    yield _concatenate(waiting)
                    waiting = []
                waiting.append({name: column[first:end] for name, column in chunk.items()})
        if waiting:
            yield _concatenate(waiting)

    def _load(self, parts: Iterable[Columns]) -> int:
        """Create the table `fingerprints` from `parts`, and return its number of rows."""
        rows = 0
        for batch in _batches(parts):
            self._database.register("batch", batch)
            into = "INSERT INTO fingerprints" if rows else "CREATE TABLE fingerprints AS"
            self._database.execute(f"{into} FROM batch")
            self._database.unregister("batch")
            rows += len(batch["key"])
        return rows

    def _count(self, table: str) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0])

    def _run(self, task: str, query: str) -> None:
        """Run a query in a thread, so that this thread can show progress and handle Ctrl-C."""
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
    """Yield a Join that spills to `folder`, and delete the folder afterwards.

    The folder must hold nothing else. It is also deleted first, in case a killed audit left it
    behind.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    settings: dict[str, Any] = {
        "memory_limit": f"{_MIN_MEGABYTES}MB",
        "temp_directory": str(folder),
        "threads": 2,  # Each thread needs additional memory.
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
            f"Comparing the files failed in the temporary folder {folder}: "
            f"{str(error).splitlines()[0]}. The scan's results are saved, so free some disk space "
            "or memory and run the same command again."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
