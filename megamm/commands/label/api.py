"""Requests to an OpenAI-compatible API. Its own client does the retries and pauses, and finds the proxy."""

import json
import os
import threading
from typing import Any

import openai

from megamm.commands.label.flags import ServerFlags
from megamm.errors import BadSample, UserError
from megamm.replies.rows import say
from megamm.storage import redact

_ROW_AT_FAULT = (400, 413, 422)
# Without these, vLLM and SGLang strip special tokens. Other servers ignore them, or refuse them by name.
_VERBATIM = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_NEW_LIMIT = "max_completion_tokens"  # Some models demand it, and older servers ignore it.


class _Refused(BadSample):
    answer = ""  # all that the server said


class Api:
    def __init__(self, url: str, flags: ServerFlags) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self.url, self._extra = redact(url), flags.extra_body or {}
        if not url.startswith(("http://", "https://")):
            raise UserError(f"--teacher-url {self.url} is not an http(s) URL. Write it like http://host:8000/v1.")
        key = (flags.api_key or os.environ.get("OPENAI_API_KEY", "")).strip() or "none"  # The client needs one.
        timeout = openai.Timeout(flags.timeout, connect=min(10, flags.timeout))
        try:
            self._client = openai.OpenAI(base_url=url, api_key=key, max_retries=flags.retries, timeout=timeout)
        except Exception as error:  # The client and its transport have many, for a URL, a proxy or certificates.
            raise UserError(f"{self.url} cannot be asked ({error}). Check --teacher-url and the proxy.") from None
        self._objections: set[str] = set()  # fields that the server's refusals have named
        self._noting = threading.Lock()

    def check_address(self) -> None:
        """Fails within seconds where nothing listens. Once something has answered, requests are more patient."""
        try:
            self._client.with_options(max_retries=min(self._client.max_retries, 2)).get("/models", cast_to=bytes)
        except openai.APIStatusError:
            pass
        except openai.APIConnectionError as error:
            raise self._silence(self.url, error) from None

    def first_model(self) -> str:
        try:
            return self._ask("models")["data"][0]["id"]
        except (LookupError, TypeError, BadSample):
            raise UserError(f"{self.url}/models lists no model. Name one with --teacher-model.") from None

    def complete(self, request: dict[str, Any]) -> Any:
        """Returns the answer to a chat request. A refusal that names a field with an alternative gets that instead."""
        objections = set(self._objections)
        while True:
            try:
                answer = self._ask("chat/completions", self._body(request, objections))
            except _Refused as refusal:
                named = {name for name in (*_VERBATIM, _NEW_LIMIT) if name in refusal.answer}
                if named <= objections:
                    raise
                objections |= named
            else:  # Only now are they known to be the cause: the refusal of a bad row may quote the whole request.
                self._note(objections)
                return answer

    def _body(self, request: dict[str, Any], objections: set[str]) -> dict[str, Any]:
        body = request | {name: value for name, value in _VERBATIM.items() if name not in objections}
        if _NEW_LIMIT in objections or self._extra.get(_NEW_LIMIT):
            body[_NEW_LIMIT] = body.pop("max_tokens")
        body |= self._extra
        if own := request.get("chat_template_kwargs"):  # A row's own win, as they do in training.
            body["chat_template_kwargs"] = (self._extra.get("chat_template_kwargs") or {}) | own
        return {name: value for name, value in body.items() if value is not None}

    def _note(self, objections: set[str]) -> None:
        with self._noting:
            if "skip_special_tokens" in objections - self._objections:
                say("notice: the server refuses `skip_special_tokens`, so its replies may lack special tokens")
            self._objections = self._objections | objections

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url = f"{self.url}/{path}"
        try:
            if body is None:
                content = self._client.get(f"/{path}", cast_to=bytes)
            else:
                content = self._client.post(f"/{path}", cast_to=bytes, body=body)
        except openai.APIConnectionError as error:
            raise self._silence(url, error) from None
        except openai.APIStatusError as error:
            said = f"status {error.status_code}, {_start(error.response.content)}"
            if error.status_code in _ROW_AT_FAULT:
                refusal = _Refused(f"is refused by the server ({said}).")
                refusal.answer = error.response.text
                raise refusal from None
            needs_key = error.status_code in (401, 403)
            remedy = "Set OPENAI_API_KEY" if needs_key else "Check the server and the model's name"
            raise UserError(f"{url} answers with {said}. {remedy}; the same command resumes.") from None
        try:
            return json.loads(content)
        except ValueError:
            raise UserError(f"{url} does not answer in JSON ({_start(content)}). Check --teacher-url.") from None

    @staticmethod
    def _silence(url: str, error: Exception) -> UserError:
        cause = str(error.__cause__ or "") or error
        return UserError(f"{url} does not answer ({cause}). Check the server and any proxy; the same command resumes.")


def _start(content: bytes) -> str:
    return " ".join(content[:300].decode(errors="replace").split())
