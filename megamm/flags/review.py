"""Gathers every refusal of a command line, so that one round of edits suffices.

A check stops at its first error, which names a flag. That flag is set aside, and the check runs again.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NoReturn, Self

from megamm.config import Config
from megamm.config.refusals import FlagsDoNotFit, Refusal, raise_any
from megamm.errors import UserError
from megamm.flags.parsing import flags_named_in
from megamm.flags.rules import bad_values, broken_rules, missing, missing_flags

# Never set aside: another model than the user's would be opened, and under --trust-remote-code its code would run.
_THE_MODEL = ("--hf-model", "--hf-revision")


class Review:
    """`config` lacks the refused flags, and holds the refusals. A later review of it goes on where this one stands."""

    def __init__(self, config: Config) -> None:
        self.config = self._as_given = config
        self._if_refused: list[Callable[[], object]] = []

    @classmethod
    def of_flags(cls, config: Config) -> Self:
        """Starts with the flags' own rules."""
        review = cls(config)
        for refusal in bad_values(config):
            review._add(refusal)
            review.config = without_flags(review.config, refusal.to_change)
        review._stand_in_for_missing()
        review._as_given = review.config
        review._settle_rules()
        return review

    def refuse(self, *texts: str) -> None:
        """Notes refusals that no other check depends on."""
        for text in texts:
            self._note(text)

    def attempt[T](self, check: Callable[[Config], T], flags_stay: bool = False) -> T | None:
        """Returns the result of `check` once it passes, or None if no flag is left to blame.

        With `flags_stay`, the remedy is another value, and what depends on the flag is not in question.
        """
        before = self.config
        result = self._repeat(check, flags_stay)
        self._settle_since(before)
        return result

    def attempt_once[T](self, check: Callable[[Config], T]) -> T | None:
        """Does as `attempt`, for a check that has nothing more to say once a flag is set aside."""
        try:
            return check(self.config)
        except UserError as error:
            self._note(str(error))
            return None

    def required[T](self, check: Callable[[Config], T], flags_stay: bool = False) -> T:
        """Does as `attempt`, for a result without which nothing more can be checked."""
        result = self.attempt(check, flags_stay)
        return self._end() if result is None else result

    def attempt_as_given(self, check: Callable[[Config], object]) -> None:
        """Does as `attempt`, but with the flags that lack another: the user may well add that one."""
        settled, self.config = self.config, replace(self._as_given, refusals=self.config.refusals)
        self._repeat(check, flags_stay=False)
        self.config = without_flags(replace(settled, refusals=self.config.refusals), settled.given - self.config.given)
        self._settle_since(settled)

    def if_refused(self, look_ahead: Callable[[], object]) -> None:
        """Has `look_ahead` add to a refusal what a run that starts would find out later."""
        self._if_refused.append(look_ahead)

    def passed(self) -> Config:
        return self._end() if self.config.refusals else self.config

    def _end(self) -> NoReturn:
        while self._if_refused:
            self._if_refused.pop(0)()
        raise_any(self.config.refusals)
        raise AssertionError("a check has failed without a refusal")

    def _repeat[T](self, check: Callable[[Config], T], flags_stay: bool) -> T | None:
        depends_on: tuple[str, ...] = ()
        seen = set()
        while True:
            try:
                return check(self.config)
            except UserError as error:
                if (text := str(error)) in seen:
                    return None
                seen.add(text)
                together = error.flags if isinstance(error, FlagsDoNotFit) else ()
            blamed = together or self._subject(text)
            if depends_on:  # The remedies that follow its first line have been given.
                text = _once_without(depends_on, text.partition("\n")[0])
            if together or depends_on:
                self._add(Refusal(text, to_remove=blamed))
            else:
                self._note(text, blamed, flags_stay)
            if not blamed:
                return None
            depends_on += together
            self.config = without_flags(self.config, blamed)
            self._stand_in_for_missing()

    def _settle_since(self, before: Config) -> None:
        """A command may have filled in values that no user could give together, so only new faults count."""
        if self.config.given != before.given:
            self._settle_rules(known=set(broken_rules(before)))

    def _settle_rules(self, known: Collection[str] = ()) -> None:
        """Notes what breaks the rules, and then what would break them once those flags are gone."""
        while True:
            blamed = {text: self._subject(text) for text in broken_rules(self.config) if text not in known}
            earlier = self.config.refusals
            for text, flags in blamed.items():
                self._note(text, flags, earlier=earlier)
            if not any(blamed.values()):
                return
            self.config = without_flags(self.config, [name for flags in blamed.values() for name in flags])
            self._stand_in_for_missing()

    def _note(
        self, text: str, flags: tuple[str, ...] = (), flags_stay: bool = False, earlier: Iterable[Refusal] | None = None
    ) -> None:
        """Leaves out what follows only from an `earlier` flag's being set aside, if that flag is to stay."""
        others = [name for name in flags_named_in(text) if name not in self.config.given]
        earlier = list(self.config.refusals if earlier is None else earlier)
        if any(name in refusal.to_change for refusal in earlier for name in others):
            self._keep(flags)
            return
        gone = [name for name in others if any(name in refusal.to_remove for refusal in earlier)]
        if gone and all(refusal.text != text for refusal in earlier):
            text = _once_without(gone, text)
        self._add(Refusal(text, to_change=flags) if flags_stay else Refusal(text, to_remove=flags))

    def _keep(self, flags: tuple[str, ...]) -> None:
        """Marks flags that are set aside, though the user is to keep them."""
        *others, last = self.config.refusals
        self.config = replace(self.config, refusals=(*others, last._replace(to_change=last.to_change + flags)))

    def _add(self, refusal: Refusal) -> None:
        self.config = replace(self.config, refusals=(*self.config.refusals, refusal))

    def _subject(self, text: str) -> tuple[str, ...]:
        """Returns the first of the user's flags that the text names."""
        config = self.config
        named = [name for name in flags_named_in(text) if name in config.given or name in config.taken]
        return tuple(name for name in named[:1] if name in config.given and name not in _THE_MODEL)

    def _stand_in_for_missing(self) -> None:
        """Gives the later checks some value for each flag that they cannot do without."""
        for flag in missing_flags(self.config):
            if any(flag.name in one.to_change + one.to_remove for one in self.config.refusals):
                self._keep((flag.name,))
            else:
                self._add(missing(flag))
            if flag.type not in (int, float):
                self._end()
            self.config = self.config.read({flag.dest: 1})


def with_any_rate_and_length(config: Config) -> Config:
    """Fills in those that are missing, for a command that does not train."""
    steps, lr = config.steps, config.optimizer.lr
    iters = 1 if steps.iters is steps.epochs is steps.samples is None else steps.iters
    return config.with_values(train_iters=iters, lr=1.0 if lr is None else lr)


def without_flags(config: Config, names: Collection[str]) -> Config:
    defaults = {flag.dest: flag.default for flag, _ in config.settings() if flag.name in names}
    return replace(config.read(defaults), given=config.given.difference(names))


def _once_without(flags: Iterable[str], text: str) -> str:
    return f"Then, without {' and '.join(dict.fromkeys(flags))}: {text}"
