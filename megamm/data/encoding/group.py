"""What a row encodes to: one sequence, or several that are packed and skipped together."""

from dataclasses import dataclass

from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.placeholders import PlacedMedia
from megamm.data.sample import Sample


@dataclass(frozen=True)
class Group:
    """A group's sequences do not attend to each other. Media that they share is decoded and encoded once."""

    sequences: tuple[EncodedSample, ...]
    samples: tuple[Sample, ...] = ()  # what they were encoded from; only in the worker that did that
    # Of a document's segment: the numbers among the document's of its first media item and of its supervised tokens.
    first_item: int = 0
    targets: range | None = None
    is_generated: bool = False  # The model that trains has just written its supervised tokens.

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def uses(self) -> list[list[tuple[int, int]]]:
        """Returns, for each distinct item, the sequences that have it and its number among their media."""
        first = self.sequences[0].media
        uses = [[(0, number)] for number in range(len(first))]
        for sequence, sample in enumerate(self.sequences[1:], 1):
            for number, item in enumerate(sample.media):
                if number < len(first) and item.media == first[number].media:
                    uses[number].append((sequence, number))
                else:
                    uses.append([(sequence, number)])
        return uses

    @property
    def media(self) -> list[PlacedMedia]:
        """Returns each item once, as the first sequence that has it places it."""
        return [self.sequences[sequence].media[number] for (sequence, number), *_ in self.uses]
