"""CSV and TSV as spreadsheets and scripts write them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import UserError
from .layouts import Fields, Layout
from .notes import Notes
from .text import MAX_RECORD_CHARS, TOO_LARGE

_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_HEADER_SEARCH_LINES = 100


@dataclass
class _Header:
    line: int
    delimiter: str
    spaced: bool  # Typed as "a, b": the space belongs to the delimiter.
    names: list[str]
    layout: Layout


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


class TableRows:
    def __init__(self, name: str, pieces: Iterator[str], fields: Fields, notes: Notes) -> None:
        self.format = "CSV"
        self._name = name
        self._pieces = pieces
        self._fields = fields
        self._notes = notes
        self._line = 0
        self._row_lines: list[str] = []
        self._row_size = 0
        self._unread: list[str] = []

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        header = self._find_header()
        self.format = _FORMATS[header.delimiter]
        width = len(header.names)
        needed = 1 + max(header.names.index(name) for name in header.layout.used)
        for cells in self._rows(header):
            if not any(cell.strip(" \t\n\xa0\x1a") for cell in cells):
                continue
            place = f"line {self._start}"
            if [cell.strip() for cell in cells[:width]] == header.names:
                self._notes.count("Skipped {} of the header", place, "repeat")
            elif len(cells) < needed or any(cell.strip() for cell in cells[width:]):
                raise self._error(
                    f"the row has {len(cells)} cell{'s' * (len(cells) != 1)}, but the header on line {header.line} has "
                    f"{width}. Put double quotes around text that holds {header.delimiter!r} or a line break, and "
                    "remove rows that aren't records"
                )
            else:
                yield place, {name: cell for name, cell in zip(header.names, cells, strict=False) if name}

    def _find_header(self) -> _Header:
        above: list[str] = []
        for line in itertools.islice(self._lines(), _HEADER_SEARCH_LINES):
            self._row_lines, self._row_size = [line], 0
            for delimiter in sorted(_FORMATS, key=line.count, reverse=True):
                names = _cells(line, delimiter)
                if names:
                    names[0] = names[0].lstrip("# ")  # As numpy writes a header.
                try:
                    layout = self._fields.layout(tuple(filter(None, names)))
                except ValueError as error:
                    raise self._error(str(error)) from None
                if layout is None:
                    continue
                # A lone "text" among rows of the same shape is a value, not the header.
                if len(layout.used) == 1 and any(1 < len(names) <= _filled(row, delimiter) for row in above):
                    continue
                if above:
                    self._notes.say(
                        f"Skipped {len(above)} line{'s' * (len(above) != 1)} above the header on line {self._line}."
                    )
                while not names[-1]:
                    names.pop()
                spaced = delimiter != "\t" and line.count(delimiter + " ") == line.count(delimiter) > 0
                return _Header(self._line, delimiter, spaced, names, layout)
            if line.strip(' \n"' + "".join(_FORMATS)):
                above.append(line)
        rows = (_cells(line, delimiter) for line in above[:3] for delimiter in _FORMATS)
        names = max(rows, key=len, default=[])
        raise UserError(
            f"{self._name} isn't JSON, and as a table it has no known header: {self._fields.advice(names)}."
        )

    def _rows(self, header: _Header) -> Iterator[list[str]]:
        while True:
            self._row_lines, self._row_size = [], 0
            reader = csv.reader(self._lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
            try:
                cells = next(reader, None)
            except csv.Error:
                first, *rest = self._row_lines
                cells = first.removesuffix("\n").split("\t")
                if header.delimiter != "\t" or len(cells) != len(header.names):
                    raise self._error(
                        "a quoted cell isn't closed, or text follows its closing quote. Inside quotes, write a quote "
                        'twice ("")'
                    ) from None
                # Scripts often write TSV with no quoting at all.
                self._notes.count("Read the quotes in {} as plain text", f"line {self._start}", "row")
                self._unread.extend(reversed(rest))
                self._line -= len(rest)
                self._row_lines = [first]
            if cells is None:
                return
            yield cells

    def _lines(self) -> Iterator[str]:
        while line := (self._unread.pop() if self._unread else self._read_line()):
            self._line += 1
            self._row_lines.append(line)
            self._row_size += len(line)
            if self._row_size > MAX_RECORD_CHARS:
                raise self._error(f"{TOO_LARGE}. Is a closing quote missing?")
            yield line

    def _read_line(self) -> str:
        line = ""
        for piece in self._pieces:
            line += piece
            if line.endswith("\n") or len(line) > MAX_RECORD_CHARS:
                break
        return line

    @property
    def _start(self) -> int:
        """The line on which the current row starts."""
        return self._line - len(self._row_lines) + 1

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._name}, line {self._start}: {cause}{'.' * (not cause.endswith('?'))}")


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))
