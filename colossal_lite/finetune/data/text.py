"""A file's bytes as text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError, brief
from .notes import Notes

MAX_RECORD_CHARS = 16_000_000
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARS:,} characters"
_PIECE_CHARS = 1 << 16

_MARKS = [  # UTF-32 first: its little-endian mark starts with UTF-16's.
    (codecs.BOM_UTF32_LE, "UTF-32LE"),
    (codecs.BOM_UTF32_BE, "UTF-32BE"),
    (codecs.BOM_UTF16_LE, "UTF-16LE"),
    (codecs.BOM_UTF16_BE, "UTF-16BE"),
]
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as 'CSV UTF-8'",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as 'CSV UTF-8'",
    b"%PDF-": "a PDF. Put its text in JSON Lines records with a 'text' field",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# What other code pages look like when read as Windows-1252: runs of accents, or a capital or sign inside a word.
_NOT_WESTERN = re.compile("[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][ŠŒŽŸÀ-ÖØ-Þ]|[a-z][ƒ†‡ˆ‰¢-¬±³¹¾¿][a-z]|\ufffd")


class TextFile:
    """Reads once, from start to end. `encoding` is final only then, as a file's first accent can come anywhere."""

    def __init__(self, path: Path, notes: Notes) -> None:
        self.path = path
        self.notes = notes
        self.encoding = "UTF-8"
        self.gzipped = False
        self._line = 1
        self._seen_utf8 = False

    def pieces(self) -> Iterator[str]:
        """Lines that end in a plain newline. A long one comes in pieces, so that memory stays bounded."""
        try:
            with self.path.open("rb") as file:
                self.gzipped = file.peek(2).startswith(b"\x1f\x8b")
                stream: Any = gzip.GzipFile(fileobj=file) if self.gzipped else file
                self.encoding = self._sniff(stream.peek(512)[:512])
                errors = "surrogateescape" if self.encoding == "UTF-8" else "strict"
                with io.TextIOWrapper(stream, self.encoding, errors) as text:
                    starts_line = True
                    while piece := text.readline(_PIECE_CHARS):
                        if "\0" in piece:
                            raise self._error("it holds a NUL byte, so the file is binary or damaged. Save it as UTF-8")
                        if errors != "strict" and not piece.isascii():
                            piece = self._settle_encoding(piece)
                        # Files joined with `cat` have byte-order marks on later lines too.
                        yield piece.lstrip("\ufeff") if starts_line else piece
                        starts_line = piece.endswith("\n")
                        self._line += starts_line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._error(f"the gzip data is cut off or damaged ({brief(error)}). Copy the file again") from None
        except UnicodeError:
            raise self._error(f"the {self.encoding} text is broken here or soon after. Save it as UTF-8") from None
        except OSError as error:
            raise UserError(f"{self.path}: can't read it: {error.strerror or brief(error)}.") from None

    def _sniff(self, head: bytes) -> str:
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise UserError(f"{self.path} is {what}.")
        if head[257:262] == b"ustar":
            raise UserError(f"{self.path} is a tar archive. Unpack it.")
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        # With no mark, UTF-16 shows by the zero in every other byte of field names.
        even, odd = head[:16:2], head[1:16:2]
        if len(odd) > 2 and all(even) and not any(odd):
            return "UTF-16LE"
        if len(odd) > 2 and all(odd) and not any(even):
            return "UTF-16BE"
        return "UTF-8"

    def _settle_encoding(self, piece: str) -> str:
        undecoded = _UNDECODED.search(piece)
        if not undecoded and self.encoding == "UTF-8":
            self._seen_utf8 = True
            return piece
        western = piece.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
        if undecoded and not self._seen_utf8 and _NOT_WESTERN.search(western):
            raise self._error(
                "the text is neither UTF-8 nor Western European (Windows-1252), and other encodings can't be told "
                "apart. Save it as UTF-8, or convert it with `iconv -f ITS_ENCODING -t UTF-8`"
            )
        # A stray pair such as "ß“" is valid UTF-8 by chance, so the majority decides.
        if not undecoded or self._seen_utf8 or len(_DECODED.findall(piece)) >= len(_UNDECODED.findall(piece)):
            raise self._error("the file mixes UTF-8 with another encoding, or is damaged. Save all of it as UTF-8")
        if self.encoding == "UTF-8":
            self.encoding = "Windows-1252"
            example = western[max(0, undecoded.start() - 15) : undecoded.end() + 15].strip()
            self.notes.say(
                f"{self.path.name} isn't UTF-8, so it was read as Windows-1252: line {self._line} has {example!r}. "
                "If that looks wrong, save it as UTF-8."
            )
        return western

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self.path}, line {self._line}: {cause}.")
