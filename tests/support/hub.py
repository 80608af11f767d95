"""A server on loopback that answers for data sets as huggingface_hub's source expects the Hub to."""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub.constants

from tests.support.stores import QuietHandler, QuietServer

_PAGE = 3


class _Handler(QuietHandler):
    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        pattern = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(pattern, url.path)):
            return self.reply(404)
        name, action, revision, path = found[1], found[2], unquote(found[3] or "main"), unquote(found[4] or "")
        if name not in hub.revisions:
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.revisions[name].get(revision)) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.files[commit]
        if action in (None, "revision"):
            return self.json({"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if name in hub.gated and action == "resolve":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        entries = _entries(files)
        if action == "paths-info":
            asked = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self.json([entry for entry in entries if entry["path"] in asked])
        if action == "tree" and (below := [x for x in entries if x["path"].startswith(f"{path}/".lstrip("/"))]):
            return self.page(below, path, url)
        if action == "resolve" and path in files:
            return self.content(files[path], commit)
        return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_GET = do_HEAD = do_POST = answer

    def json(self, value, **headers):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})

    def page(self, entries, path, url):
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        recursive, start = query.get("recursive", "").lower() == "true", int(query.get("cursor", 0))
        entries = [entry for entry in entries if recursive or entry["path"].rpartition("/")[0] == path]
        link = f'<{self.server.url}{url.path}?recursive={recursive}&cursor={start + _PAGE}>; rel="next"'
        self.json(entries[start : start + _PAGE], **({"Link": link} if entries[start + _PAGE :] else {}))

    def content(self, content, commit):
        headers = {"ETag": f'"{_oid(content)}"', "X-Repo-Commit": commit}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, content, headers)
        start, part = int(span[1]), content[int(span[1]) : int(span[2] or len(content)) + 1]
        return self.reply(
            206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}
        )


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def _entries(files):
    folders = {name.rsplit("/", depth)[0] for name in files for depth in range(1, name.count("/") + 1)}
    entries = [{"type": "directory", "path": name, "oid": _oid(name.encode())} for name in sorted(folders)]
    return entries + [{"type": "file", "path": x, "oid": _oid(files[x]), "size": len(files[x])} for x in sorted(files)]


class Hub(QuietServer):
    def __init__(self):
        super().__init__(_Handler)
        self.hub, self.revisions, self.files, self.gated = self, {}, {}, set()

    def push(self, name, files, branch="main"):
        """Commits the files, which are text or bytes by path, and returns the commit."""
        commit = _oid(repr((name, files)).encode())
        self.files[commit] = {path: x.encode() if isinstance(x, str) else x for path, x in files.items()}
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit


def use_hub(url, set_attribute=setattr):
    """Does what HF_ENDPOINT would have done as huggingface_hub was imported."""
    set_attribute(huggingface_hub.constants, "ENDPOINT", url)
    set_attribute(
        huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
