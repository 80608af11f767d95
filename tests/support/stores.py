"""Real servers on loopback: moto's S3, behind a proxy that notes each request and can spoil it."""

import contextlib
import functools
import http.client
import logging
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from megamm.storage import clients


class Request(NamedTuple):
    method: str
    path: str  # with the bucket and the query
    range: str | None
    key: str  # the access key that signed it, by which a test can tell its nodes apart
    sent: int = 0  # bytes of the reply's body


class QuietServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up, and are killed."""

    def stop(self):
        self.shutdown()
        self.server_close()


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


_ERRORS = {"503": (503, "ServiceUnavailable"), "throttle": (503, "SlowDown"), "403": (403, "InvalidAccessKeyId")}


class _Proxy(QuietHandler):
    def forward(self):
        store = self.server.store
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("Authorization", "").partition("Credential=")[2].partition("/")[0]
        request = Request(self.command, self.path, self.headers.get("Range"), key)
        if fault := store.fault(request):
            store.faults.append(fault)
            self.close_connection = fault not in _ERRORS
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            return self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        if fault == "drop":
            return None
        status, content, headers = store.ask(self.command, self.path, body, self.headers)
        store.requests.append(request._replace(sent=len(content)))
        if fault == "lose reply":
            return None
        self.reply(status, content[: len(content) // 2] if fault else content, headers)
        if fault == "stall":
            self.rfile.read(1)  # until the client hangs up
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class S3:
    """Set `fault` to a function from a `Request` to None or a fault.

    Those are "503", "throttle", "403", "drop", "lose reply", "cut" and "stall".
    """

    def __init__(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._moto.start()
        self._proxy = QuietServer(_Proxy)
        self._proxy.store = self
        self.endpoint = self._proxy.url
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "MADEUPKEYID",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # botocore's own pauses take seconds.
        }
        self.reset()

    def reset(self):
        self.fault, self.faults, self.requests = lambda request: None, [], []

    def bucket(self, folder=None):
        """Returns the URL of a new bucket, which holds the folder's files."""
        url = f"s3://b{uuid.uuid4().hex[:12]}"
        self.ask("PUT", url.removeprefix("s3:/"))
        for file in Path(folder).rglob("*") if folder else ():
            if file.is_file():
                self.put(f"{url}/{file.relative_to(folder)}", file.read_bytes())
        return url

    def put(self, url, content):
        headers = {"x-amz-acl": "public-read", "Content-Type": "application/octet-stream"}
        headers["Authorization"] = "AWS4-HMAC-SHA256 Credential=TEST/20260101/us-east-1/s3/aws4_request"  # to overwrite
        assert self.ask("PUT", quote(url.removeprefix("s3:/")), content, headers)[0] == 200

    def over_http(self, url):
        return self.endpoint + url.removeprefix("s3:/")

    def ask(self, method, path, body=b"", headers=()):
        """Makes a request of moto itself, past the proxy."""
        with contextlib.closing(http.client.HTTPConnection(*self._moto.get_host_and_port())) as connection:
            connection.request(method, path, body, {name: v for name, v in dict(headers).items() if name != "Expect"})
            reply = connection.getresponse()
            kept = {
                name: value for name, value in reply.getheaders() if name not in ("Connection", "Transfer-Encoding")
            }
            return reply.status, reply.read(), kept

    def main(self, main, **environment):
        """Returns `main` for `train`, whose ranks do not inherit the test's environment."""
        return functools.partial(_in_environment, self.environment | environment, main)

    def stop(self):
        self._proxy.stop()
        self._moto.stop()


def _in_environment(environment, main, *args, **kwargs):
    os.environ.update({name: str(value).replace("{rank}", os.environ["RANK"]) for name, value in environment.items()})
    return main(*args, **kwargs)


def forget_clients():
    """A client reads the environment once."""
    clients._stores.clear()
