"""Tells a URL from a path, and keeps its secrets out of every text: they are its login and its query."""

import re
from typing import NamedTuple

from megamm.errors import UserError

WEB = ("http", "https")
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.:-]+:/")  # with one slash too, as `Path` leaves it
_PARTS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:([^/?]*)@)?(.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,20}://)([^/?\s]*@)?([^?\s]*)(\?\S*[^\s.,:;'\")])?")
_QUERY = re.compile(r"\?[\w.-]+=")  # Outside the web, any other ? belongs to a glob.
BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
_STAND_IN = re.compile(r"hidden=(\d+)")


class Secrets(NamedTuple):
    login: str = ""
    query: str = ""


# A URL's text has only a number in place of its secrets. So flags and messages can go anywhere, and still be opened.
_numbers: dict[tuple[str, Secrets], int] = {}


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def take_apart(text: str) -> tuple[str, str, Secrets]:
    """Returns the scheme, the host with the path, and the secrets. It also reads what `stand_in` wrote."""
    scheme = text.strip().partition(":")[0].lower()
    if not (parts := _PARTS.fullmatch(text.strip())) or "::" in text.partition("://")[0]:
        raise UserError(f"a URL that starts with {scheme}: is not of the form {scheme}://host/path. Write it so.")
    login, rest, query = parts[2] or "", parts[3], ""
    if scheme in BUCKETS:
        if ":" in login or (":" in rest.partition("/")[0] and "@" in rest) or _QUERY.search(rest):
            raise UserError(f"a URL with {scheme}:// takes no key or query. Set keys in the environment.")
        return scheme, f"{login}@{rest}" if login else rest, Secrets()  # Azure writes container@account.
    if scheme in WEB or _QUERY.search(rest):
        rest, _, query = rest.partition("#")[0].partition("?")
    if (number := _STAND_IN.fullmatch(query)) and 0 < int(number[1]) <= len(_numbers):
        host, secrets = list(_numbers)[int(number[1]) - 1]
        if host == rest.partition("/")[0]:  # They go to no other.
            return scheme, rest, secrets
    return scheme, rest, Secrets(login, query)


def stand_in(host: str, secrets: Secrets) -> str:
    """Returns what ends a URL's text in place of its secrets."""
    return f"?hidden={_numbers.setdefault((host, secrets), len(_numbers) + 1)}" if any(secrets) else ""


def redact(text: str) -> str:
    """Takes the login and the query out of each URL in a text."""

    def public(url: re.Match[str]) -> str:
        login, query = url[2] or "", url[4] or ""
        if url[1][:-3].lower() in BUCKETS and ":" not in login and not _QUERY.match(query):
            return url[0]
        return url[1] + url[3] + (query if _STAND_IN.fullmatch(query[1:]) else "?hidden" if query else "")

    return _URL_IN_TEXT.sub(public, text) if "://" in text else text
