"""A worker's job of decoding the media that its rank was assigned. It reads each item's row again for the bytes."""

import functools
from collections.abc import Sequence

from megamm.data.encoding.media_encoder import Decoded
from megamm.data.findings import Finding
from megamm.data.media.identity import content_name
from megamm.data.media.kinds import READERS
from megamm.data.setup import DataSetup
from megamm.data.towers.media_assignment import Item, cache_key, fingerprint
from megamm.errors import BadSample


def decode_media(setup: DataSetup, name: str, items: Sequence[Item]) -> dict[Item, Decoded | Finding]:
    """Returns the tower's inputs for each item, or why its row cannot train."""
    read = functools.cache(functools.partial(setup.encoder.read, setup.datasets[name]))

    def decode(item: Item) -> Decoded | Finding:
        encoder = setup.encoders[item.model]
        if item.row < 0:
            return encoder.media.decoded(READERS[item.kind].blank, setup.dtype)
        try:
            sample = read(item.row)[item.place[0]]
            media = dict(enumerate(encoder.media.tracks(sample))).get(item.place[1])
            if media is None or fingerprint(sample, (planned := encoder.media.plan(media))[1]) != item.fingerprint:
                raise BadSample("has other text or media sizes than when it was measured. Start the run again.")
        except BadSample as error:
            return setup.finding(name, item.row, "changed", error)
        try:
            if item.slices is None:
                inputs = encoder.media.decoded(media, setup.dtype, planned, setup.reduced_decoding)
            else:
                inputs = encoder.media.part_inputs(media, item.slices, setup.dtype, planned, setup.reduced_decoding)
            if item.key and item.key != cache_key(item.model, content_name(media), item.slices):
                raise BadSample(f"{media} changed while it was being read. Start the run again.")
            return inputs
        except BadSample as error:
            return setup.finding(name, item.row, "bad", error)

    return {item: decode(item) for item in items}
