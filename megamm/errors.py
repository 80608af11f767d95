"""The errors that are the user's to fix. They are printed without a traceback."""


class UserError(Exception):
    """Bad input. The message names the file, row or flag, and the remedy."""


class BadSample(UserError):
    """One sample cannot be used. Whoever knows its row puts that in front of the message."""


class TeacherMismatch(UserError):
    """A teacher's stored logits are not for this sample. Never skipped. Whoever knows its row puts that in front."""
