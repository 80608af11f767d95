"""The errors that are the user's to fix. They are printed without a traceback."""

# The words of faults that may pass. Errors cross processes as text, so the launcher knows them by these.
UNREACHABLE = "cannot be reached"  # a store behind a URL
WORKER_KILLED = "a data worker was killed"
STAGE_KILLED = "this rank's training process was ended by"


class UserError(Exception):
    """Bad input. The message names the file, row or flag, and the remedy."""


class BadSample(UserError):
    """One sample cannot be used. Whoever knows its row puts that in front of the message."""


class TeacherMismatch(UserError):
    """A teacher's stored logits are not for this sample. Never skipped. Whoever knows its row puts that in front."""
