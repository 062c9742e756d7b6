"""CSV and TSV as spreadsheets and scripts write them. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import UserError
from .layouts import Fields, Layout, find_layout
from .notes import Notes
from .text import MAX_RECORD_CHARS, TOO_LARGE

_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_HEADER_SEARCH_LINES = 100
_TITLE_LINES = 5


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
    def __init__(self, name: str, text: str, fields: Fields, notes: Notes) -> None:
        self.format = "CSV"
        self._name, self._fields, self._notes = name, fields, notes
        self._lines = re.findall(".*\n|.+", text)
        # The numbers of the current row's first line, and of the last line that was read.
        self._start = self._end = 0

    def __iter__(self) -> Iterator[tuple[str, dict[str, str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
        header = self._find_header()
        self.format = _FORMATS[header.delimiter]
        width = len(header.names)
        needed = 1 + max(header.names.index(name) for name in header.layout.used)
        keys = [name or f"unnamed column {number}" for number, name in enumerate(header.names, 1)]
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
                yield place, dict(zip(keys, cells, strict=False))

    def _find_header(self) -> _Header:
        lines = self._lines
        best: _Header | None = None
        # A lone "Text" or "Messages" may be a title, so look a little further for a header of several columns.
        while self._end < min(best.line + _TITLE_LINES if best else _HEADER_SEARCH_LINES, len(lines)):
            header = self._as_header(next(self._next_row()), lines[: self._start - 1])
            if header and (best is None or len(header.layout.used) > 1):
                best = header
                if len(header.names) > 1:
                    break
        if best is None:
            rows = (_cells(line, delimiter) for line in _written(lines[: self._end])[:3] for delimiter in _FORMATS)
            widest: list[str] = max(rows, key=len, default=[])
            advice = self._fields.advice(widest)
            raise UserError(f"{self._name} isn't JSON, and as a table it has no known header: {advice}.")
        if skipped := len(_written(lines[: best.line - 1])):
            self._notes.say(f"Skipped {skipped} line{'s' * (skipped != 1)} above the header on line {best.line}.")
        self._end = best.line
        return best

    def _as_header(self, line: str, above: list[str]) -> _Header | None:
        # One column shows no delimiter, and then the file's name is the only hint.
        hint = "\t" if ".tsv" in self._name.lower() else ","
        for delimiter in sorted(_FORMATS, key=lambda mark: (line.count(mark), mark == hint), reverse=True):
            names = _cells(line.lstrip("#"), delimiter)  # numpy writes its header as a comment.
            try:
                layout = find_layout(self._fields, tuple(filter(None, names)))
            except ValueError as error:
                raise self._error(str(error)) from None
            if layout is None:
                continue
            while not names[-1]:
                names.pop()
            # A cell that says "text", among rows of the same shape, is a value.
            if len(layout.used) == 1 and any(1 < len(names) <= _filled(row, delimiter) for row in above):
                continue
            spaced = delimiter != "\t" and line.count(delimiter + " ") == line.count(delimiter) > 0
            return _Header(self._start, delimiter, spaced, names, layout)
        return None

    def _rows(self, header: _Header) -> Iterator[list[str]]:
        while self._end < len(self._lines):
            lines = self._next_row()
            try:
                cells = next(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True))
            except csv.Error:
                cells, self._end = self._lines[self._start - 1].removesuffix("\n").split("\t"), self._start
                if header.delimiter != "\t" or len(cells) != len(header.names):
                    raise self._error(
                        "a quoted cell isn't closed, or text follows its closing quote. Inside quotes, write a quote "
                        'twice ("")'
                    ) from None
                # Scripts often write TSV with no quoting at all.
                self._notes.count("Read the quotes in {} as plain text", f"line {self._start}", "row")
            self._lines[self._start - 1] = ""  # let go as the tokens pile up
            yield cells

    def _next_row(self) -> Iterator[str]:
        """The lines from here on, for as long as a row may be."""
        self._start, size = self._end + 1, 0
        while self._end < len(self._lines):
            line, self._end = self._lines[self._end], self._end + 1
            if (size := size + len(line)) > MAX_RECORD_CHARS:
                raise self._error(f"{TOO_LARGE}. Is a closing quote missing?")
            yield line

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._name}, line {self._start}: {cause}{'.' * (not cause.endswith('?'))}")


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


def _written(lines: list[str]) -> list[str]:
    return [line for line in lines if line.strip(' \n"' + "".join(_FORMATS))]
