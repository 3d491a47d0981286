"""Opens a CSV, TSV, Parquet or JSON Lines file as a table of text, in an in-memory DuckDB.

DuckDB sees only a private copy under a fixed name, and columns by position. So neither the file's
name nor its headers can act as SQL, a glob or a URL.
"""

import codecs
import gzip
import io
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from homebody.core.errors import InputError, MachineError
from homebody.simulate.columns import Role, show
from homebody.simulate.layout import SAMPLE_LINES, find_layout, line_of_record

StrPath = str | os.PathLike[str]

_NOT_TABLES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Excel workbook or a zip archive",
    (b"SQLite format 3\0",): "an SQLite database",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed with something other than gzip",
}
_SPARE_CELLS = 8  # Rows may end in more separators than the header does.


@dataclass
class Table:
    """After `load`, the view `cells` has the record's number `n` and the text columns c0, c1..."""

    name: str
    db: duckdb.DuckDBPyConnection
    columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source: str = ""  # SQL for the file's records, with the columns c0, c1... and `overflow`
    parameters: list[Any] = field(default_factory=list)
    row_of: Callable[[int], int] = lambda record: record + 1

    def load(self, wanted: Iterable[int], required: Sequence[int] = ()) -> None:
        """Read the wanted columns, trimmed, leaving out rows that lack a required cell."""
        wanted = sorted(set(wanted))
        cells = ", ".join(f"{_trimmed(f'c{i}')} AS c{i}" for i in wanted)
        self.db.execute(
            f"CREATE TABLE records AS SELECT {cells}, overflow FROM ({self.source})",
            self.parameters,
        )
        if (record := self.one("SELECT min(rowid) FROM records WHERE overflow")) is not None:
            raise self.error(record, _TOO_MANY_CELLS)
        filled = f"coalesce({', '.join(f'c{i}' for i in wanted)}) IS NOT NULL"
        whole = " AND ".join([filled, *(f"c{i} IS NOT NULL" for i in required)])
        what = " or ".join(show(self.columns[i]) for i in required)
        self._warn_of(f"{filled} AND NOT ({whole})", f"with an empty {what}")
        # Files joined end to end repeat their header.
        header = " AND ".join(f"c{i} IS NOT DISTINCT FROM getvariable('h{i}')" for i in wanted)
        for i in wanted:
            self.db.execute(f"SET VARIABLE h{i} = ?", [self.columns[i] or None])
        self._warn_of(f"{filled} AND {header}", "repeating the header")
        self.db.execute(
            f"CREATE VIEW cells AS SELECT rowid AS n, * FROM records WHERE {whole} AND NOT({header})"
        )
        if not self.one("SELECT count(*) FROM cells"):
            lack = f"with a value for {what.replace(' or ', ' and ')}" if required else "of data"
            raise InputError(f"{self.name} has no rows {lack}. Check how it was exported.")

    def _warn_of(self, condition: str, what: str) -> None:
        count, first = self.one(f"SELECT [count(*), min(rowid)] FROM records WHERE {condition}")
        if count:
            rows = "1 row" if count == 1 else f"{count:,} rows"
            self.warnings.append(
                f"{self.name}: left out {rows} {what}, the first at row {self.row_of(first)}."
            )

    def one(self, query: str) -> Any:
        return self.db.execute(query).fetchall()[0][0]

    def array(self, expression: str) -> NDArray[Any]:
        """An expression that is never NULL, for each row in file order."""
        return np.asarray(self.db.execute(f"SELECT {expression} AS v FROM cells").fetchnumpy()["v"])

    def distinct(self, expression: str) -> tuple[list[str], NDArray[np.int32]]:
        """The sorted distinct texts ("" for an empty cell), and each row's index into them."""
        texts = f"SELECT n, coalesce({expression}, '') AS v FROM cells"
        self.db.execute(
            "CREATE OR REPLACE TABLE words AS SELECT v, (row_number() OVER (ORDER BY v) - 1)::INT"
            f" AS code FROM (SELECT DISTINCT v FROM ({texts}))"
        )
        words = self.db.execute("SELECT v FROM words ORDER BY code").fetchnumpy()["v"].tolist()
        found = self.db.execute(f"SELECT n, code FROM ({texts}) JOIN words USING (v)").fetchnumpy()
        codes = np.full(self.one("SELECT max(rowid) + 1 FROM records"), -1, np.int32)
        codes[np.asarray(found["n"])] = found["code"]  # A join keeps no order.
        return words, codes[codes >= 0]

    def error(self, record: int, problem: str) -> InputError:
        return InputError(f"{self.name}, row {self.row_of(record)}: {problem}")

    def bad_value(self, expression: str, bad: NDArray[np.bool_], problem: str) -> InputError:
        """An error that quotes the first bad row's value and goes on with `problem`."""
        record = int(self.array("n")[bad.argmax()])
        value = self.one(f"SELECT coalesce({expression}, '') FROM cells WHERE n = {record}")
        return self.error(record, f"{show(value)} {problem}")


_TOO_MANY_CELLS = "it has more cells than the header. Put quotes around cells with a separator."


def _trimmed(cell: str) -> str:
    # The test on the two end characters is many times cheaper than trim() itself.
    ends = f"ascii({cell}) BETWEEN 33 AND 126 AND ascii({cell}[-1]) BETWEEN 33 AND 126"
    return f"CASE WHEN {ends} THEN {cell} ELSE nullif(trim({cell}, ' \t\n\r\xa0\ufeff'), '') END"


@contextmanager
def open_table(path: StrPath, encoding: str, roles: Sequence[Role]) -> Iterator[Table]:
    """Open a file, whatever its extension. `roles` help to tell the header from a title."""
    name = os.fspath(path)
    with TemporaryDirectory(prefix="homebody-") as folder, _connect(folder) as db:
        table = Table(name if name.isprintable() else repr(name), db)
        try:
            _attach(table, Path(path), encoding, roles, Path(folder, "copy"))
            yield table
        except (duckdb.OutOfMemoryException, MemoryError):
            raise MachineError(f"{table.name} does not fit in memory. Use a sample.") from None
        except duckdb.Error as error:
            raise _explain(table, error) from error


def _connect(folder: str) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": "1GB",  # Beyond this, it spills into the private folder.
            "threads": min(4, os.cpu_count() or 1),
            "temp_directory": folder,
        }
    )
    return db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")


def _attach(table: Table, path: Path, encoding: str, roles: Sequence[Role], copy: Path) -> None:
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with path.open("rb") as file:
            data = io.BufferedReader(gzip.open(file)) if file.peek()[:2] == b"\x1f\x8b" else file
            for marks, kind in _NOT_TABLES.items():
                if data.peek().startswith(marks):
                    raise InputError(f"{table.name} is {kind}. Save or unpack it as CSV.")
            if data.peek().startswith(b"PAR1"):
                with copy.open("wb") as out:
                    shutil.copyfileobj(data, out)
                _attach_parquet(table, copy)
            else:
                with io.TextIOWrapper(data, encoding) as text:
                    _attach_text(table, text, roles, copy)
    except LookupError:
        raise InputError(f"--encoding {show(encoding)} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeError:
        raise _undecodable(table, encoding) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{table.name} is a damaged gzip file. Copy it again.") from None
    except IsADirectoryError:
        raise InputError(f"{table.name} is a folder. Name one file in it.") from None
    except OSError as error:
        if error.filename != str(path):
            raise MachineError(f"Can't copy {table.name} to {copy.parent}: {error}.") from error
        raise InputError(f"Can't read {table.name}: {error.strerror}. Check the path.") from None


def _undecodable(table: Table, encoding: str) -> InputError:
    return InputError(
        f"{table.name} is not {encoding.removesuffix('-sig')} text. "
        "Name its encoding with --encoding, such as cp1252 or utf-16."
    )


def _attach_text(table: Table, text: io.TextIOBase, roles: Sequence[Role], copy: Path) -> None:
    lines: list[str] = list(islice(text, SAMPLE_LINES))
    sample = "".join(lines)
    if "\0" in sample:
        raise _undecodable(table, text.encoding)
    is_json = re.match(r'\s*(\[\s*)?\{\s*["}]', sample)
    layout = find_layout(lines, roles) if lines and not is_json else None
    with copy.open("w", encoding="utf-8", newline="") as out:
        out.writelines(lines[layout.end if layout else 0 :])
        shutil.copyfileobj(text, out)
    if is_json:
        return _attach_json(table, copy, is_array=bool(is_json[1]))
    if layout is None:
        raise InputError(f"{table.name} is empty. It needs a header and rows of data.")
    table.columns = list(layout.header)
    table.row_of = lambda record: line_of_record(copy, layout, record)
    width = len(layout.header)
    cells = [f"c{i}" for i in range(width + _SPARE_CELLS)]
    # Short rows are padded, which the parallel reader can't combine with quoted line breaks.
    table.source = (
        f"SELECT *, trim(concat({', '.join(cells[width:])})) != '' AS overflow FROM read_csv(?,"
        " delim = ?, columns = ?, auto_detect = false, header = false, quote = '\"', escape = '\"',"
        " new_line = '\\n', null_padding = true, parallel = false, strict_mode = true)"
    )
    table.parameters = [str(copy), layout.separator, dict.fromkeys(cells, "VARCHAR")]
    return None


def _attach_parquet(table: Table, copy: Path) -> None:
    file = "read_parquet(?, hive_partitioning = false)"
    schema = table.db.execute(f"DESCRIBE SELECT * FROM {file}", [str(copy)]).fetchall()
    table.columns = [column[0].strip() for column in schema]
    cells = ", ".join(f"#{i + 1}::VARCHAR AS c{i}" for i in range(len(schema)))
    table.source = f"SELECT {cells}, false AS overflow FROM {file}"
    table.parameters = [str(copy)]


def _attach_json(table: Table, copy: Path, is_array: bool) -> None:
    def line_of(record: int) -> int:
        with copy.open(encoding="utf-8") as file:
            numbers = (number for number, line in enumerate(file, 1) if line.strip())
            return next(islice(numbers, record, None))

    if not is_array:
        table.row_of = line_of
    # A malformed line becomes NULL and keeps its place, so that it can be named.
    options = "format = 'array'" if is_array else "format = 'nd', ignore_errors = true"
    table.db.execute(
        f"CREATE TABLE objects AS SELECT json FROM read_json_objects(?, {options})", [str(copy)]
    )
    bad = table.one("SELECT min(rowid) FROM objects WHERE json IS NULL OR json NOT LIKE '{%'")
    if bad is not None:
        raise table.error(bad, "it is not a JSON object. Write one whole object on each line.")
    shapes = table.db.execute(
        "SELECT json_keys(json) FROM objects GROUP BY ALL ORDER BY min(rowid)"
    ).fetchall()
    keys = list(dict.fromkeys(key for (shape,) in shapes for key in shape))
    if not keys:
        raise InputError(f"{table.name} holds only empty objects. Check how it was exported.")
    table.columns = [key.strip() for key in keys]
    cells = ", ".join(f"v[{i + 1}] AS c{i}" for i in range(len(keys)))
    values = "SELECT json_extract_string(json, ?) AS v FROM objects"
    table.source = f"SELECT {cells}, false AS overflow FROM ({values})"
    table.parameters = [["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]]


def _explain(table: Table, error: duckdb.Error) -> InputError:
    cause = re.sub(r"""["']?\S*homebody-\S+""", "it", str(error).splitlines()[0])
    return InputError(f"{table.name} is damaged or cut short ({cause}). Export it again.")
