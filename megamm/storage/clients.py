"""The client for each kind of URL: its extra, its settings, and where fsspec's common calls fall short."""

import asyncio
import contextlib
import datetime
import importlib
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.asyn import sync
from fsspec.callbacks import Callback
from fsspec.config import apply_config

from megamm.storage import retries
from megamm.storage.errors import StoreError
from megamm.storage.store import Status, Store

CONNECTIONS = 16  # of one process
_LARGEST_PART = 100 * 2**20  # bytes that a client sends before it reports progress
HUB_KEYS = "Set HF_TOKEN or run hf auth login on every node, and accept any terms on the repository's page."
_TALKATIVE = ("botocore", "aiobotocore", "azure", "httpx", "httpx2")  # Some log each URL, signed ones too.


class _Bucket(Store):
    """It makes no folders: a bucket has none, and fsspec would create the bucket itself if its name is mistyped."""

    def write(self, address: str, content: bytes) -> None:
        self._send(len(content), lambda _: self.fs._pipe_file(address, content))

    def upload(self, source: Path, address: str) -> None:
        self._send(source.stat().st_size, lambda sent: self.fs._put_file(str(source), address, callback=sent))

    def _send(self, size: int, send: Callable[[Callback], Awaitable[object]]) -> None:
        """The clients time only the reply, and would wait for ever for a store that does not take the request."""
        seconds = retries.silence() * (2 + min(size, _LARGEST_PART) / 2**20)

        async def watched() -> None:
            async with asyncio.timeout(seconds) as deadline:

                def put_off(*progress: object) -> None:
                    if not deadline.expired():
                        deadline.reschedule(self.fs.loop.time() + seconds)

                await send(Callback(hooks={"progress": put_off}))

        sync(self.fs.loop, watched)


class _S3(_Bucket):
    keys = (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to keys that may use it, and "
        "AWS_ENDPOINT_URL for a store other than Amazon's. A public bucket takes FSSPEC_S3_ANON=true."
    )

    def __init__(self) -> None:
        config = {
            "retries": {"mode": os.environ.get("AWS_RETRY_MODE", "standard")},
            "connect_timeout": retries.silence(),
            "read_timeout": retries.silence(),
            "max_pool_connections": CONNECTIONS,
        }
        # Cloudflare's R2 takes only parts of one size.
        super().__init__(_file_system("s3fs", "S3FileSystem", "s3", config_kwargs=config, fixed_upload_size=True))
        self.fs.retries = 1  # s3fs would multiply botocore's attempts by 25.
        self._client = self.fs.connect()
        self.fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)

    def read(self, address: str, start: int, stop: int) -> tuple[bytes, str]:
        """Takes the version from the same reply, which saves a request."""
        bucket, key, _ = self.fs.split_path(address)

        async def get() -> tuple[bytes, str]:
            span = f"bytes={start}-{stop - 1}"
            reply = await self._client.get_object(Bucket=bucket, Key=key, Range=span, **self.fs.req_kw)
            with contextlib.closing(reply["Body"]) as body:
                return await body.read(), reply.get("ETag", "").strip('"')

        return sync(self.fs.loop, get)


def _timestamp(text: str) -> datetime.datetime:
    """botocore's own parser takes most of the time of a long listing."""
    try:
        return datetime.datetime.fromisoformat(text)
    except (ValueError, TypeError):
        return importlib.import_module("botocore.utils").parse_timestamp(text)


class _Google(_Bucket):
    keys = "Set GOOGLE_APPLICATION_CREDENTIALS to the key file of an account that may use it."

    def __init__(self) -> None:
        # The package's default class also talks gRPC, which does not survive a fork.
        super().__init__(_file_system("gcsfs.core", "GCSFileSystem", "gcs", requests_timeout=_aiohttp_timeout("gcs")))


class _Azure(_Bucket):
    keys = (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or "
        "AZURE_STORAGE_SAS_TOKEN, to keys that may use it."
    )

    def __init__(self, address: str) -> None:
        waits = {"connection_timeout": retries.silence(), "read_timeout": retries.silence()}
        try:
            super().__init__(_file_system("adlfs", "AzureBlobFileSystem", "azure", address, **waits))
        except ValueError:  # Its text may quote the connection string.
            raise StoreError(f"no account is set, or its settings are malformed. {self.keys}") from None


class _Hub(Store):
    keys = HUB_KEYS
    can_write = False

    def __init__(self) -> None:
        super().__init__(_file_system("huggingface_hub", "HfFileSystem", "hf", use_listings_cache=True))

    def read(self, address: str, start: int, stop: int) -> tuple[bytes, str]:
        return self.fs.cat_file(address, start, stop, cache_type="none"), self.status(address).version


class _Web(Store):
    """fsspec's own calls report any failure as a missing file, and take a whole file for the range they asked for."""

    keys = "Check the URL's login, or sign it anew if its signature has expired."
    can_list = can_write = False

    def __init__(self) -> None:
        options = {"timeout": _aiohttp_timeout("http"), "trust_env": True, "auto_decompress": False}
        super().__init__(
            _file_system("fsspec.implementations.http", "HTTPFileSystem", "http", client_kwargs=options, encoded=True)
        )
        self._session = sync(self.fs.loop, self.fs.set_session)

    def status(self, address: str) -> Status:
        """Asks for one byte, since a signed URL is good for GET alone."""

        async def get() -> Status:
            async with self._get(address, Range="bytes=0-0") as reply:
                if reply.status == 416:
                    return Status(0, _version(reply))
                _check(reply)
                if reply.status == 206:
                    await reply.read()  # so that the connection can be used again
                    return Status(int(reply.headers["Content-Range"].rpartition("/")[2]), _version(reply))
                size = reply.content_length or sum([len(chunk) async for chunk in reply.content.iter_any()])
                return Status(size, _version(reply), has_ranges=False)

        return sync(self.fs.loop, get)

    def read(self, address: str, start: int, stop: int) -> tuple[bytes, str]:
        async def get() -> tuple[bytes, str]:
            async with self._get(address, Range=f"bytes={start}-{stop - 1}") as reply:
                _check(reply)
                content = await reply.read() if reply.status == 206 else (await reply.content.readexactly(stop))[start:]
                return content, _version(reply)

        return sync(self.fs.loop, get)

    def copy_to(self, address: str, file: IO[bytes]) -> None:
        async def get() -> None:
            async with self._get(address) as reply:
                _check(reply)
                async for chunk in reply.content.iter_any():
                    file.write(chunk)

        sync(self.fs.loop, get)

    def _get(self, address: str, **headers: str) -> Any:
        headers = {**self.fs.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        return self._session.get(self.fs.encode_url(address), headers=headers)


class _BadStatus(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"status {status}, {reason}")
        self.status = status


def _check(reply: Any) -> None:
    if reply.status >= 300:  # aiohttp's own error would quote the URL.
        raise _BadStatus(reply.status, reply.reason)


def _version(reply: Any) -> str:
    return reply.headers.get("ETag", "").removeprefix("W/").strip('"') or reply.headers.get("Last-Modified", "")


def _aiohttp_timeout(extra: str) -> Any:
    return _imported("aiohttp", extra).ClientTimeout(sock_connect=retries.silence(), sock_read=retries.silence())


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StoreError(f"its client is not installed ({error}). Run pip install 'megamm[{extra}]'.") from None


def _file_system(module: str, name: str, extra: str, address: str = "", **defaults: Any) -> Any:
    """Makes a file system. What the user has set in fsspec's configuration wins over the defaults."""
    kind = getattr(_imported(module, extra), name)
    options = {"use_listings_cache": False, **defaults, **apply_config(kind, {})}
    return kind(skip_instance_cache=True, **options | (kind._get_kwargs_from_urls(address) if address else {}))


def _any_other(scheme: str, address: str) -> Store:
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise StoreError(f"fsspec knows no {scheme}://. Use s3, gs, az, https or hf, or a local path.") from None
    except ImportError as error:
        raise StoreError(f"its client is not installed. {error}") from None
    return Store(fsspec.core.url_to_fs(address, skip_instance_cache=True, use_listings_cache=False)[0])


def _connect(scheme: str, address: str) -> Store:
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.WARNING)
    match scheme:
        case "s3" | "s3a":
            return _S3()
        case "gs" | "gcs":
            return _Google()
        case "az" | "abfs" | "abfss":
            return _Azure(address)
        case "http" | "https":
            return _Web()
        case "hf":
            return _Hub()
    return _any_other(scheme, address)


# A forked process makes its own clients. It keeps its parent's, since closing them would break the parent's sockets.
_stores: dict[tuple[int, str, str], Store] = {}
_locks: dict[int, threading.Lock] = {}


def store_for(address: str) -> Store:
    """Returns this process's client for a URL. Its threads share it."""
    scheme, _, rest = address.partition("://")
    is_one_client = scheme in ("s3", "s3a", "gs", "gcs", "http", "https", "hf")
    key = (os.getpid(), scheme, "" if is_one_client else rest.partition("/")[0])
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _stores:
            _stores[key] = _connect(scheme, address)
        return _stores[key]
