"""Counts that may not fit in memory."""


class DiskCounter:
    """It lives in a private temporary database, which SQLite moves to the disk as it grows and deletes on `close`."""

    def __init__(self) -> None:
        import sqlite3

        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.execute("PRAGMA cache_size = -16384")  # in KB
        self._connection.execute("CREATE TABLE counts (name TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID")

    def add(self, name: str) -> int:
        """How often the name has been added, this time included."""
        if self._connection.execute("INSERT OR IGNORE INTO counts VALUES (?, 1)", (name,)).rowcount:
            return 1
        update = "UPDATE counts SET count = count + 1 WHERE name = ? RETURNING count"
        return int(self._connection.execute(update, (name,)).fetchall()[0][0])

    def close(self) -> None:
        self._connection.close()
