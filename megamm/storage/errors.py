"""What can go wrong with a store. None is an `OSError` or a `BadSample`, so none passes for a damaged file or row."""

from megamm.errors import UserError


class StoreError(UserError):
    """A request has failed for good. The message names the URL, without its secrets."""


class Missing(StoreError):
    """The store answers that it has no such object."""


class Refused(StoreError):
    """There are no keys, or the store does not accept them."""


class Unreachable(StoreError):
    """The store has failed for as long as it is waited for."""


class Changed(StoreError):
    """An object was replaced between two reads of it."""
