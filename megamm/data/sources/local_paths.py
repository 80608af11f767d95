"""What a path means wherever a user writes one: `~` is the home folder, and braces stand for several names."""

import os
import re

from braceexpand import braceexpand

from megamm.data import limits
from megamm.errors import UserError
from megamm.storage import as_path, is_url

_BRACES = re.compile(r"\\.|\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]")


def local_path(subject: str, text: str) -> str:
    """Returns `text` with a leading `~` expanded. `subject` is the flag or the key that gives it."""
    if not text.strip():
        raise UserError(f"{subject} is given an empty path. Give one, or . for the working folder.")
    if is_url(text):
        scheme = text.strip().partition(":/")[0]  # The rest may hold a password.
        raise UserError(f"{subject} is given a URL ({scheme}://), and takes only local paths. Copy or mount it.")
    return expand_home(text)


def path_or_url(subject: str, text: str) -> str:
    """Does as `local_path`, but also takes a URL, which it returns without its secrets."""
    if not is_url(text):
        return local_path(subject, text)
    try:
        return str(as_path(text))
    except UserError as error:
        raise UserError(f"{subject}: {error}") from None


def expand_home(text: str) -> str:
    """Expands `~` as a shell does. `Path.expanduser` would raise for a name such as ~draft."""
    return os.path.expanduser(text)  # noqa: PTH111


def expand_braces(pattern: str) -> list[str]:
    """Returns the names that the pattern stands for. With unbalanced braces it stands for itself."""
    try:
        if count_names(pattern) > limits.BRACE_NAMES:
            raise UserError(
                f"the braces of {pattern[:200]} stand for more than {limits.BRACE_NAMES:,} names. Narrow their range."
            )
        return list(braceexpand(pattern))
    except ValueError:
        return [pattern]


def count_names(pattern: str) -> int:
    """Returns at least the number of names that `braceexpand` gives. It builds whole ranges before it yields one."""
    finished, current = [0], [1]  # for each open brace: the names of its earlier options, and of the present one
    for token in _BRACES.finditer(pattern):
        if token[1] is not None:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            current[-1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
            if len(current) > limits.NESTING:
                raise UserError(f"the braces of {pattern[:200]} are nested more than {limits.NESTING} deep.")
        elif token[0] == "," and len(current) > 1:
            finished[-1], current[-1] = finished[-1] + current[-1], 1
        elif token[0] == "}" and len(current) > 1:
            options = finished.pop() + current.pop()
            current[-1] *= options
    return current[0]
