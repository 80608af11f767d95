"""Tries a request again for as long as its failure may pass, and says in plain words why it has failed for good.

The clients retry a refused or throttled request themselves. This outlasts them, and covers stalled and cut bodies.
"""

import errno
import itertools
import random
import time
from collections.abc import Callable, Iterator

from megamm.errors import UNREACHABLE, UserError
from megamm.storage.errors import Missing, Refused, StoreError, Unreachable
from megamm.storage.urls import redact

_FIRST_PAUSE = 0.1  # seconds
_FEWEST_ATTEMPTS = 3
# S3's, under a status of 400 or 404. An upload in parts is unknown once it has ended, though that reply may be lost.
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "BadDigest", "IncompleteBody", "NoSuchUpload")
_NO_KEYS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "ProfileNotFound")
_LASTING = ("ParamValidationError", "ClientConnectorCertificateError", "OfflineModeIsEnabled", "InvalidURL")

_timeout = 60.0


def set_timeout(seconds: float) -> None:
    """Sets how long a failing request is tried, in this process and those that it forks."""
    global _timeout
    _timeout = seconds


def silence() -> float:
    """Returns the seconds without a byte after which one attempt is given up."""
    return _timeout / 6


def retried[T](url: str, keys: str, attempt: Callable[[], T]) -> T:
    """Returns what `attempt` does, or raises a `StoreError`. `keys` says where this store's keys come from."""
    start = time.monotonic()
    for count in itertools.count(1):
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each client has classes of its own.
            reason = _reason(error)
            if lasting := _lasting(url, keys, error, reason):
                raise lasting from None
        if count >= _FEWEST_ATTEMPTS and (waited := time.monotonic() - start) >= _timeout:
            break
        # The stores advise pauses that double, with jitter. The global generator is the run's, and must not move.
        time.sleep(random.SystemRandom().uniform(0.5, 1) * min(_FIRST_PAUSE * 2 ** min(count - 1, 20), silence()))
    raise Unreachable(
        f"{url} {UNREACHABLE}: {count} attempts in {waited:.0f} s have failed ({reason}). Check the store and its "
        "endpoint, or raise --storage-timeout."
    )


def _lasting(url: str, keys: str, error: Exception, reason: str) -> StoreError | None:
    """Returns the error to raise, or None if another attempt may succeed."""
    causes = list(_causes(error))
    names = {type(cause).__name__ for cause in causes}
    status = next(filter(None, map(_status, causes)), None)
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in causes):
        return None  # A broken reply, to which aiohttp gives status 400.
    if status and (status >= 500 or status in (408, 429) or any(code in str(causes) for code in _PASSING_CODES)):
        return None
    if names.intersection(_NO_KEYS):
        return Refused(f"{url} needs keys, and none were found ({reason}). {keys}")
    if status in (404, 410) or isinstance(error, FileNotFoundError | NotADirectoryError):
        return Missing(f"{url} does not exist. Check the URL.")
    if status in (401, 403) or isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return Refused(f"{url}: access is refused ({reason}). {keys}")
    is_mistake = isinstance(error, ValueError | TypeError | NotImplementedError | FileExistsError | IsADirectoryError)
    is_local = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    if (status and status >= 300) or is_mistake or is_local or names.intersection(_LASTING):
        return StoreError(f"{url} cannot be used ({reason}). Check the URL and the store's settings.")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status, from wherever the client keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    places = (getattr(one, name, None) for one in (error, response) for name in ("status", "status_code", "code"))
    return next((status for status in places if isinstance(status, int)), None)


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return redact(lines[0])[:200].rstrip(".")
