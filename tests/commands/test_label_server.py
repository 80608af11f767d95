import base64
import collections
import contextlib
import io
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from megamm.commands.label import command
from megamm.data.sources.paths import open_dataset
from megamm.errors import UserError
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import words
from tests.support.teachers import replies_in, rows_of


class Handler(BaseHTTPRequestHandler):
    """Repeats the question, after the faults that the test has planned for it."""

    def do_GET(self):
        self.send(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = request["messages"][-1]["content"]
        question = content if isinstance(content, str) else content[-1]["text"]
        server.requests[question].append(request)
        server.arrivals.append((self.path, time.monotonic()))
        fault = server.faults[question].pop(0) if server.faults.get(question) else None
        if self.headers["Authorization"] != "Bearer secret":
            self.send(401, {"error": "no key"})
        elif unknown := [name for name in server.refuses if name in request]:
            self.send(400, {"error": {"message": server.refuses[unknown[0]]}})
        elif isinstance(fault, dict):
            self.send(200, {"choices": [fault]})
        elif fault == "quote":
            self.send(422, {"detail": [{"msg": "no such role", "input": request}]})
        elif fault == "later":
            self.send(429, {"error": "planned"}, pause="0.75")
        elif isinstance(fault, int):
            self.send(fault, {"error": "planned"})
        elif fault == "stall":
            server.over.wait(20)
        elif fault != "hang up":
            if isinstance(fault, threading.Barrier):
                fault.wait(20)
            answer = {"choices": [{"message": {"content": f"re: {question}"}, "finish_reason": "stop"}]}
            self.send(200, answer, missing=9 * (fault == "cut"))

    def send(self, status, answer, missing=0, pause=None):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing))
        if pause:
            self.send_header("Retry-After", pause)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        server.requests, server.faults, server.over = collections.defaultdict(list), {}, threading.Event()
        server.arrivals, server.refuses = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(server.over.set)
        yield server


def label(server, folder, rows, flags=""):
    data = write_rows(folder / "data.jsonl", rows)
    command.run(words("--teacher-url", server.url, "--data-path", data, "--output", folder / "out", flags))
    return replies_in(folder / "out/replies.jsonl")


def questions(count):
    return [chat(f"q{row}", "old") for row in range(count)]


def test_no_row_is_lost_or_moved_by_failures(server, tmp_path):
    together = threading.Barrier(2)  # Neither is answered before the other has been asked.
    server.faults = {"q0": [together], "q1": [together], "q2": [429, 503], "q3": ["hang up"], "q5": ["cut"]}
    server.faults["q8"] = ["stall"]
    assert label(server, tmp_path, questions(14), "--concurrency 3 --request-timeout 2") == [
        f"re: q{n}" for n in range(14)
    ]
    assert [len(server.requests[f"q{row}"]) for row in (2, 3, 5, 8)] == [3, 2, 2, 2]


def test_a_request_carries_the_images_as_training_sees_them_and_the_settings(server, tmp_path):
    plain = noise_image(tmp_path / "a.jpg", (30, 20))
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    flags = "--max-new-tokens 7 --temperature 0.5 --top-p 0.9 --system-prompt 'be brief'"
    label(server, tmp_path, [chat("q", "old", "a.jpg", "clear.png")], flags)
    (request,) = server.requests["q"]
    assert [request[key] for key in ("model", "max_tokens", "temperature", "top_p")] == ["served", 7, 0.5, 0.9]
    system, user = request["messages"]
    assert system == {"role": "system", "content": "be brief"}
    first, second = (part["image_url"]["url"] for part in user["content"][:2])
    assert first == "data:image/jpeg;base64," + base64.b64encode(plain.read_bytes()).decode()
    assert Image.open(io.BytesIO(base64.b64decode(second.split(",")[1]))).getpixel((0, 0)) == (255, 255, 255)


def test_a_server_that_stays_down_ends_the_run_and_the_same_command_resumes(server, tmp_path):
    server.faults = {"q5": [500, 500]}
    with pytest.raises(UserError, match=r"status 500.*resumes"):
        label(server, tmp_path, questions(7), "--concurrency 1 --retries 1")
    assert not (tmp_path / "out/replies.jsonl").exists()
    assert label(server, tmp_path, questions(7)) == [f"re: q{row}" for row in range(7)]
    assert [len(server.requests[f"q{row}"]) for row in range(4)] == [1] * 4


def test_a_row_that_the_server_refuses_is_a_bad_sample_and_a_wrong_key_is_not(server, tmp_path):
    with pytest.raises(UserError, match=r"status 401.*OPENAI_API_KEY"):
        label(server, tmp_path, questions(3), "--api-key wrong --on-bad-sample skip")
    with pytest.raises(UserError, match="--top-k needs a teacher that runs here"):
        label(server, tmp_path, questions(3), "--top-k 5")
    server.faults = {"q1": [400, 400]}
    with pytest.raises(UserError, match="line 2: is refused by the server"):
        label(server, tmp_path, questions(3))
    assert label(server, tmp_path, questions(3), "--on-bad-sample skip") == ["re: q0", "re: q2"]
    assert rows_of(tmp_path / "out/skipped-samples.jsonl")[0]["row"].endswith("line 2")


def test_a_run_that_skips_every_row_fails(server, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "<image>"}], "image": "absent.png"}] * 2
    with pytest.raises(UserError, match="all 2 rows were skipped"):
        label(server, tmp_path, rows, "--on-bad-sample skip")


def ending(reason, content="half", **fields):
    return {"message": {"content": content, **fields}, "finish_reason": reason}


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_is_kept_where_training_reads_it(server, tmp_path, field):
    server.faults = {"q0": [ending("stop", "four", **{field: "two and two"})]}
    assert label(server, tmp_path, questions(2)) == ["four", "re: q1"]
    dataset = open_dataset("data", [str(tmp_path / "out/replies.jsonl")])
    assert [dataset[row].turns[-1].extras for row in (0, 1)] == [(("reasoning_content", "two and two"),), ()]


def test_only_a_reply_that_ended_or_met_the_limit_is_stored(server, tmp_path, capsys):
    server.faults = {
        "q0": [ending("abort")],  # The next try succeeds.
        "q1": [ending("abort")] * 3,
        "q2": [ending("content_filter")],
        "q3": [ending("repetition")],
        "q4": [ending("length", None, reasoning_content="let me see")],
        "q5": [ending("length")],
        "q6": [ending("eos_token", "whole")],
    }
    replies = label(server, tmp_path, questions(7), "--on-bad-sample skip --max-skipped-fraction 0.9")
    assert replies == ["re: q0", "half", "whole"]
    causes = [row["cause"] for row in rows_of(tmp_path / "out/skipped-samples.jsonl")]
    for cause, phrase in zip(causes, ("abort", "content_filter", "repetition", "--max-new-tokens"), strict=True):
        assert phrase in cause
    assert "1 replies were cut" in capsys.readouterr().out


def test_the_pause_that_the_server_asks_for_is_kept(server, tmp_path):
    server.faults = {"q0": ["later"]}
    assert label(server, tmp_path, questions(1)) == ["re: q0"]
    (_, first), (_, second) = server.arrivals
    assert second - first >= 0.75  # longer than the client's own first pause


@contextlib.contextmanager
def closed_port():
    with socket.socket() as held:  # It does not listen.
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_requests_go_through_the_proxy_of_the_environment(server, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    tunnels = []
    monkeypatch.setattr(Handler, "do_CONNECT", lambda self: (tunnels.append(self.path), self.send(403, {})), False)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(name.upper(), server.url.removesuffix("/v1"))
    with closed_port() as port:
        server.url = f"https://127.0.0.1:{port}/v1"
        with pytest.raises(UserError, match=r"does not answer \(403"):
            label(server, tmp_path, questions(1), "--retries 0")
        assert tunnels == [f"127.0.0.1:{port}"]
        server.url = f"http://127.0.0.1:{port}/v1"
        assert label(server, tmp_path, questions(1)) == ["re: q0"]
        assert server.arrivals[0][0] == f"{server.url}/chat/completions"


def test_a_wrong_address_is_not_tried_for_long(server, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    with closed_port() as port, pytest.raises(UserError, match="does not answer"):
        server.url = f"http://127.0.0.1:{port}/v1"
        label(server, tmp_path, questions(1), "--teacher-model served")
    assert 0 < sum(pauses) < 2


def test_the_extra_body_adds_replaces_and_removes_fields_and_must_stay_on_a_resume(server, tmp_path):
    rows = [chat("q", "old") | {"chat_template_kwargs": {"enable_thinking": False}}]
    extra = {"min_p": 0.1, "temperature": None, "max_completion_tokens": 9}
    extra["chat_template_kwargs"] = {"enable_thinking": True, "effort": "low"}
    label(server, tmp_path, rows, f"--extra-body '{json.dumps(extra)}'")
    (request,) = server.requests["q"]
    assert request == {
        **{"model": "served", "messages": [{"role": "user", "content": "q"}]},
        **{"min_p": 0.1, "max_completion_tokens": 9},
        **{"skip_special_tokens": False, "spaces_between_special_tokens": False},
        "chat_template_kwargs": {"enable_thinking": False, "effort": "low"},
    }
    with pytest.raises(UserError, match="other settings: --extra-body was"):
        label(server, tmp_path, rows)
    with pytest.raises(UserError, match="--extra-body sets `stream`"):
        label(server, tmp_path, rows, """--extra-body '{"stream": true}'""")


def test_a_strict_server_gets_the_fields_that_it_takes(server, tmp_path, capsys):
    server.refuses = {name: f"unknown: {name}" for name in ("skip_special_tokens", "spaces_between_special_tokens")}
    server.refuses["max_tokens"] = "this model takes max_completion_tokens"
    assert label(server, tmp_path, questions(2), "--concurrency 1 --max-new-tokens 7") == ["re: q0", "re: q1"]
    (request,) = server.requests["q1"]
    assert request["max_completion_tokens"] == 7
    assert capsys.readouterr().err.count("may lack special tokens") == 1


def test_a_refusal_that_quotes_the_request_costs_no_other_row_its_special_tokens(server, tmp_path):
    server.faults = {"q0": ["quote"] * 2}
    assert label(server, tmp_path, questions(2), "--concurrency 1 --on-bad-sample skip") == ["re: q1"]
    assert server.requests["q1"][0]["skip_special_tokens"] is False
