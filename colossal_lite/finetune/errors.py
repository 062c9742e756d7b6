"""What the user is told when their input is wrong."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A mistake that the user can mend. Its message, shown with no traceback, names the place, cause and fix."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".: ") or type(error).__name__
