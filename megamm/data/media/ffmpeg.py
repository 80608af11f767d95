"""Opens video and audio with PyAV, so that no file can hang a worker or make it open another."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import av

from megamm.data import limits
from megamm.data.media.access import open_media
from megamm.data.sample import Media
from megamm.errors import BadSample
from megamm.storage.remote_file import RemoteFile

# Playlists (HLS, concat) name other files and URLs, and are left out.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,asf,gif,ogg,wav,w64,aiff,mp3,flac,aac"}


def read_stream[T](media: Media, read: Callable[[Any, Any], T]) -> T:
    """Calls `read(container, stream)` in a thread, which is left behind if FFmpeg never returns."""
    file = open_media(media)
    if isinstance(raw := getattr(file, "raw", None), RemoteFile):
        raw.ends_at_fault = True  # PyAV would print the error, and drop it.
    result: Future[T] = Future()

    def run() -> None:
        try:
            with file, av.open(file, "r", container_options=_OPTIONS) as container:
                stream = container.streams.best("video" if media.kind == "video" else "audio")
                if stream is None or stream.codec_context is None:
                    raise ValueError(f"it has no {media.kind} stream")
                stream.codec_context.thread_count = 1  # The workers are the parallelism.
                value = read(container, stream)
            result.set_result(value)
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return _awaited(result, raw) if isinstance(raw, RemoteFile) else result.result(limits.READ_SECONDS)
    except TimeoutError:
        raise BadSample(f"{media} takes over {limits.READ_SECONDS} s to read. Shorten it or encode it again.") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadSample(f"{media} cannot be read ({reason}). Replace the file or remove the row.") from None


def _awaited[T](result: Future[T], file: RemoteFile) -> T:
    """Holds neither a store's slowness nor its failure against the file."""
    start = time.monotonic()
    while not wait([result], 1).done:
        if time.monotonic() - start - file.waited > limits.READ_SECONDS:
            raise TimeoutError
    if file.fault:
        raise file.fault
    return result.result()
