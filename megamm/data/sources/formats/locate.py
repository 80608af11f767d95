"""Turns the ways in which rows name their media into `Media`."""

import base64
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from megamm.data.sample import LmdbKey, Media, Url
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath, RemotePath
from megamm.storage.urls import BUCKETS, WEB, Secrets

_EXTENSIONS = {
    "image": "jpg jpeg png webp bmp tif tiff avif heic heif ppm pgm jp2 gif jpgs pngs",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv wmv",
    "audio": "wav mp3 flac ogg opus m4a aac",
}
_KINDS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{256,}={0,2}\s*")  # longer than a file name can be, and without a dot


def kind_of(name: str) -> str | None:
    return _KINDS.get(name.rpartition(".")[2].lower())


def file_name(reference: str) -> str:
    """Returns the last part of a path or a URL."""
    path = reference.partition("?")[0] if "://" in reference else reference
    return path.strip().replace("\\", "/").rpartition("/")[2]


@dataclass(frozen=True)
class Locator:
    root: AnyPath = Path()
    lmdb: Path | None = None
    downloads: Path | None = None  # None: URLs are refused

    def media(self, kind: str, given: Any) -> Media:
        """Returns the item that a path, a URL or the content itself stands for."""
        return Media(kind, self._source(kind, given))

    def by_id(self, image_id: Any, source: Any) -> Media:
        """Returns the image of that id in an LMDB. `source` names one of several databases in a folder."""
        database = self.lmdb or self.root
        if isinstance(database, RemotePath):
            raise BadSample("has an image_id, and an LMDB cannot be read from a URL. Copy it, and set --lmdb-path.")
        if isinstance(source, str) and not (database / "data.mdb").exists() and database.is_dir():
            database /= source
        return Media("image", LmdbKey(database, str(image_id).zfill(8)))

    def _source(self, kind: str, given: Any) -> Any:
        if isinstance(given, bytes) or (isinstance(given, Image.Image) and kind == "image"):
            return given
        if not isinstance(given, str | Path):
            raise BadSample(f"has its {kind} given as {type(given).__name__}. Give a path.")
        text = str(given).strip()
        if text.startswith("data:") or _BASE64.fullmatch(text):
            return _from_base64(kind, text.rpartition(",")[2])
        scheme, is_url, _ = text.partition("://")
        if is_url and scheme.lower() in (*WEB, *BUCKETS):
            return self._at_url(kind, text)
        name = text.removeprefix("file://").replace("\\", "/")
        return Path(name) if name.startswith("/") else self.root / name

    def _at_url(self, kind: str, url: str) -> RemotePath | Url:
        """What lies below the root is as safe to read as the root that the user has named."""
        root = self.root
        if isinstance(root, RemotePath) and url.startswith(folder := f"{replace(root, secrets=Secrets())}/"):
            name = url.removeprefix(folder)
            if root.scheme not in WEB or "?" not in name:
                return root / (unquote(name) if root.scheme in WEB else name)
        if self.downloads is None:
            raise BadSample(f"has its {kind} given as a URL. Pass --fetch-urls, or save it and give its path.")
        if url.lower().startswith(WEB):
            return Url(url, self.downloads)
        try:
            return RemotePath.parse(url)
        except UserError as error:
            raise BadSample(f"has its {kind} at a URL that cannot be used: {error}") from None


def _from_base64(kind: str, text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except ValueError:
        raise BadSample(f"has an inline {kind} that is not valid base64. Encode it again.") from None
