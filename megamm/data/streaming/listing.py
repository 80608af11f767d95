"""Lists the shards that a data flag names. None is opened."""

from collections.abc import Sequence
from dataclasses import replace

from megamm.data.cache import name_for
from megamm.data.sources.containers.energon import Shard
from megamm.data.sources.hub_sets import data_path
from megamm.data.sources.paths import ReadOptions, plan_sources, print_notices, source_names
from megamm.data.streaming.shard_cache import ShardCache
from megamm.data.streaming.shard_list import ListedShard, Mixing, StreamedSet, StreamedSource
from megamm.errors import UserError
from megamm.storage import RemotePath, as_path


def list_set(
    flag: str, words: Sequence[str], options: ReadOptions, split: str = "train", *, mixing: Mixing, cache: ShardCache
) -> StreamedSet:
    """Does for --streaming what `open_dataset` does without it."""
    notices, sources = list[str](), []
    planned, found = plan_sources(flag, words, options, split, notices)
    for one, name, by_part in zip(planned, source_names(planned), found, strict=True):
        shards: list[ListedShard] = []
        for part, files in zip(one.parts, by_part, strict=True):
            if part.choose or part.repeats != 1:
                raise UserError(
                    f"{flag}: the mixture takes some rows of {part.paths[0]}, or repeats them, and --streaming does "
                    "not count rows. Give weights in its place."
                )
            own = replace(options, media_root=part.root or options.media_root)
            is_alone = [file.path for file in files] == [data_path(part.paths[0])]
            shards += [ListedShard(file, _size(flag, file), own, is_alone) for file in files]
        if one.weight and not shards and len(planned) > 1:
            raise UserError(f"{flag}: {one.path} has a weight, but gives no rows. Leave it out.")
        given = name_for([as_path(path).absolute().parts for part in one.parts for path in part.paths])
        weighs_rows = one.parts[0].weighs_rows
        sources.append(StreamedSource(name, (), one.weight, weighs_rows=weighs_rows, shards=tuple(shards), given=given))
    print_notices(flag, notices, sources)
    return StreamedSet(sources, mixing, cache)


def _size(flag: str, shard: Shard) -> int | None:
    if isinstance(shard.path, RemotePath):
        return shard.path.known.size if shard.path.known else None
    try:
        return shard.path.stat().st_size
    except OSError as error:
        raise UserError(f"{flag}: cannot read {shard.path} ({error.strerror}). Check the path.") from None
