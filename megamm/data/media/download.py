"""Downloads media into the cache, so that an item's header and its content are those of one file."""

import time
from pathlib import Path
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3

from megamm.data import limits
from megamm.data.cache import cache_file, name_for
from megamm.data.media.retries import retried
from megamm.data.sample import Url
from megamm.errors import BadSample
from megamm.storage import redact

_SILENCE_SECONDS = 20
_MOST_REDIRECTS = 10


def download(url: Url) -> Path:
    name = name_for(url.address)
    path, deadline = url.downloads / name[:2] / name, time.monotonic() + limits.READ_SECONDS

    def fetch() -> None:
        with _request(url.address) as response:
            if response.status >= 300:
                may_pass = response.status >= 500 or response.status in (408, 429)
                raise (ConnectionError if may_pass else OSError)(f"status {response.status}, {response.reason}")
            with cache_file(path) as file:
                while chunk := response.read1(2**20, decode_content=False):
                    file.write(chunk)
                    if file.tell() > limits.MEDIA_BYTES or time.monotonic() > deadline:
                        raise OSError(f"over {limits.MEDIA_BYTES >> 20} MiB or {limits.READ_SECONDS} s")

    try:
        if not path.exists():
            retried(fetch)
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise BadSample(f"{url} cannot be fetched ({redact(str(error))}). Fix the URL or remove the row.") from None
    return path


def _request(address: str) -> urllib3.BaseHTTPResponse:
    """Follows redirects itself, since each address may need another proxy."""
    for _ in range(_MOST_REDIRECTS + 1):
        client = _client_for(urllib3.util.parse_url(address))
        response = client.request("GET", address, preload_content=False, retries=False, timeout=_SILENCE_SECONDS)
        if not (target := response.get_redirect_location()):
            return response
        response.close()
        address = urljoin(address, target)
    raise OSError("too many redirects")


def _client_for(url: urllib3.util.Url) -> urllib3.PoolManager:
    """Returns a client that obeys the environment's proxy settings. It is not kept, as workers fork."""
    proxy = getproxies().get(url.scheme or "")
    if not proxy or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager()
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login and unquote(login)))
