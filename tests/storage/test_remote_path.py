import glob
import io
import itertools
import pickle
import random
import socket
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from megamm.data.forked_pool import ForkedPool
from megamm.errors import UserError
from megamm.storage import Changed, Missing, Refused, StoreError, Unreachable, as_path, redact, remote_path, retries
from tests.support.stores import QuietServer, forget_clients

CONTENT = random.Random(0).randbytes(300_000)
NAMES = ["a.json", "a b#%.json", "a-1/x.json", "a/x.json", "a/.y.json", "a/b/z.json", ".h/x.json", "é.txt"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "_timeout", 1.5)
    forget_clients()
    yield
    forget_clients()


def test_listings_and_globs_are_those_of_a_disk(s3, tmp_path):
    for name in NAMES:
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_text(name)
    local, remote = tmp_path / "set", as_path(s3.bucket(tmp_path)) / "set"
    s3.put(f"{remote}/a/", b"")  # what a console makes for a folder
    assert [(x.name, x.is_dir()) for x in remote.iterdir()] == [(x.name, x.is_dir()) for x in sorted(local.iterdir())]
    for pattern in ["*.json", "**/*.json", "*/x.json", "a/**", "a/.*", "?/*/*", "**/b/*", "a/x.json", "no/*", ".h/*"]:
        files = sorted(local / name for name in glob.glob(pattern, root_dir=local, recursive=True))  # noqa: PTH207
        expected = [file.read_bytes() for file in files if file.is_file()]
        assert [file.read_bytes() for file in remote.glob(pattern) if file.is_file()] == expected, pattern
    assert (as_path(s3.over_http(str(remote))) / "a/../a b#%.json").read_bytes() == b"a b#%.json"


def test_a_listing_goes_through_all_its_pages(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "4")
    bucket = s3.bucket()
    for number in range(10):
        s3.put(f"{bucket}/{number}", bytes(number))
    assert [file.status().size for file in as_path(bucket).files_below()] == list(range(10))
    assert len(s3.requests) == 3


@pytest.mark.parametrize("over_http", [False, True])
def test_reads_are_ranged_and_outlast_every_fault(s3, impatient, monkeypatch, over_http):
    monkeypatch.setattr(remote_path, "_PART", 2**17)
    s3.put(url := f"{s3.bucket()}/a.bin", CONTENT)
    path = as_path(s3.over_http(url) if over_http else url).pinned()
    for fault in ["503", "throttle", "drop", "cut", "stall"]:
        s3.reset()
        s3.fault = lambda request, faults=iter([fault]): next(faults, None)  # noqa: B008
        assert path.read_range(1000, 3000) == CONTENT[1000:3000]
        assert s3.faults == [fault] and {request.range for request in s3.requests} == {"bytes=1000-2999"}
    s3.fault = lambda request, faults=itertools.cycle(["cut", None, None]): next(faults)  # noqa: B008
    with path.open() as file:
        assert (file.read(10), file.seek(-5, io.SEEK_END), file.read()) == (CONTENT[:10], 299_995, CONTENT[-5:])
    path.copy_to(copy := io.BytesIO())
    assert copy.getvalue() == path.read_bytes() == CONTENT
    s3.reset()
    for other in (CONTENT[::-1], b"short"):
        s3.put(url, other)
        with pytest.raises(Changed, match=r"a\.bin changed"):
            path.read_range(100, 200)


def test_a_web_server_without_ranges_gives_the_right_bytes(tmp_path):
    (tmp_path / "a.bin").write_bytes(CONTENT)
    server = QuietServer(partial(SimpleHTTPRequestHandler, directory=tmp_path))
    path = as_path(f"{server.url}/a.bin")
    path.copy_to(copy := io.BytesIO())
    assert (path.read_range(70, 90), copy.getvalue()) == (CONTENT[70:90], CONTENT)
    server.stop()


def test_each_failure_has_its_own_message(s3, impatient, monkeypatch):
    s3.put(url := f"{s3.bucket()}/a.bin", b"a")
    with pytest.raises(Missing, match=f"{url}x does not exist"):
        as_path(url + "x").read_bytes()
    s3.fault = lambda request: "403"
    with pytest.raises(Refused, match=f"{url}: access is refused.*AWS_ACCESS_KEY_ID"):
        as_path(url).exists()
    s3.fault = lambda request: "503"
    with pytest.raises(Unreachable, match=f"{url} cannot be reached"):
        as_path(url).exists()
    forget_clients()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Refused, match=f"{url} needs keys, and none were found"):
        as_path(url).exists()
    forget_clients()
    for module, scheme, extra in [("s3fs", "s3", "s3"), ("gcsfs.core", "gs", "gcs"), ("adlfs", "az", "azure")]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(StoreError, match=rf"{scheme}://b/a: its client is not installed.*megamm\[{extra}\]"):
            as_path(f"{scheme}://b/a").exists()
    with pytest.raises(StoreError, match="fsspec knows no s4://"):
        as_path("s4://b/a").exists()


def test_an_upload_that_the_store_does_not_take_ends(s3, impatient, monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "_timeout", 0.3)
    (tmp_path / "a").write_bytes(CONTENT)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for send in (lambda path: path.write_bytes(b"a"), lambda path: path.upload(tmp_path / "a")):
            with pytest.raises(Unreachable, match="s3://bucket/a cannot be reached"):
                send(as_path("s3://bucket/a"))


def test_a_large_file_goes_up_in_parts_and_through_faults(s3, tmp_path):
    (tmp_path / "a").write_bytes(content := CONTENT * 360)
    faults = {"partNumber=2": "503", "POST /": "lose reply"}

    def fault(request):
        said = f"{request.method} {request.path}"
        return next((faults.pop(sign) for sign in list(faults) if sign in said and "uploadId" in said), None)

    path, s3.fault = as_path(f"{s3.bucket()}/a"), fault
    path.upload(tmp_path / "a")
    assert s3.faults == ["503", "lose reply"] and path.read_bytes() == content


def test_secrets_are_sent_but_never_shown(s3):
    s3.put(url := f"{s3.bucket()}/a.bin", b"a")
    signed = s3.over_http(url) + "?Signature=SECRET%2F"
    shown = str(path := as_path(signed))
    assert as_path(shown).read_bytes() == pickle.loads(pickle.dumps(path)).read_bytes() == b"a"
    assert all(request.path.endswith("?Signature=SECRET%2F") for request in s3.requests)
    s3.fault = lambda request: "403"
    with pytest.raises(Refused) as refused:
        path.read_bytes()
    with pytest.raises(UserError, match="takes no key") as in_url:
        as_path("s3://id:SECRET/x@bucket/a")
    texts = [shown, repr(path), refused.value, in_url.value, as_path("https://me:SECRET@host/a"), redact(f"({signed})")]
    assert "SECRET" not in " ".join(map(str, texts))
    assert redact("s3://b/a?.tar and https://me:pw@host/a?b=c.") == "s3://b/a?.tar and https://host/a?hidden."


def test_a_forked_worker_and_its_parent_both_go_on_reading(s3):
    path = as_path(s3.bucket()) / "a.bin"
    path.write_bytes(CONTENT)
    with ForkedPool(2) as pool:
        assert list(pool.map(path.read_range, [0, 5], [5, 9])) == [CONTENT[:5], CONTENT[5:9]]
    assert path.read_bytes() == CONTENT
    path.unlink()
    assert not path.exists()


def test_a_listed_file_of_any_other_file_system_is_read_until_it_is_replaced(tmp_path):
    (file := as_path(f"memory://{tmp_path.name}/a.json")).write_bytes(b"first")
    (listed,) = file.parent.iterdir()
    assert listed.read_bytes() == b"first"
    file.write_bytes(b"other")
    with pytest.raises(Changed):
        listed.read_bytes()
