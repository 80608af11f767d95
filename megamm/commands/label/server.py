"""A teacher behind an OpenAI-compatible API."""

import io
import json
import mimetypes
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any, Self

from PIL import ExifTags, Image

from megamm.commands.label.flags import LabelFlags
from megamm.data.encoding.grounding.tags import filled
from megamm.data.media.access import open_media
from megamm.data.media.images import decode_image
from megamm.data.sample import Media, Sample, Turn
from megamm.data.sources.formats.writing import data_url
from megamm.errors import BadSample, UserError
from megamm.replies.rows import Row
from megamm.replies.sampling import row_seed

# Values of `finish_reason`, as servers spell them. Any other, such as content_filter, leaves a reply that is not whole.
_ENDED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_CUT = ("length", "max_tokens", "model_length")
_INTERRUPTED = ("abort", "error")  # by the server's own trouble, so that the row may do better next time


class ServedTeacher:
    def __init__(self, url: str, flags: LabelFlags) -> None:
        from megamm.commands.label.api import Api  # Its client is slow to import, and a local teacher needs none.

        self._flags, self._api = flags, Api(url, flags.server)
        self.name = flags.teacher or self.reached()._api.first_model()

    def reached(self) -> Self:
        """Returns this teacher, once something answers at its address."""
        self._api.check_address()
        return self

    def reply(self, rows: Sequence[Row]) -> None:
        """Adds a reply to each row's sample, which is a prompt."""
        # Its threads, unlike an executor's, do not delay an exit.
        with ThreadPool(self._flags.server.concurrency) as pool:
            for _ in pool.imap_unordered(self._reply, rows):
                pass

    def _reply(self, row: Row) -> None:
        prompt = row.sample
        assert prompt is not None
        with row.failing():
            request = self._request(prompt, row.number)
            for _ in range(1 + min(self._flags.server.retries, 2)):
                message, ending = self._choice(request)
                if ending not in _INTERRUPTED:
                    break
            row.sample, row.is_unended = replace(prompt, turns=(*prompt.turns, _turn(message, ending))), ending in _CUT

    def _request(self, prompt: Sample, number: int) -> dict[str, Any]:
        flags = self._flags.replies
        return {
            "model": self.name,
            "messages": [_message(turn) for turn in _with_names(prompt).turns],
            "tools": list(prompt.tools) or None,
            "chat_template_kwargs": dict(prompt.template_kwargs) or None,
            "max_tokens": flags.max_new_tokens,
            "temperature": flags.temperature,
            "top_p": flags.top_p,
            "top_k": flags.top_k,
            "seed": row_seed(flags.seed, number) if flags.temperature else None,
        }

    def _choice(self, request: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        answer = self._api.complete(request)
        try:
            choice = answer["choices"][0]
            return dict(choice["message"]), choice.get("finish_reason")
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{self._api.url} answers with no `choices`: {str(answer)[:200]}") from None


def _turn(message: dict[str, Any], ending: Any) -> Turn:
    text, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
    if message.get("tool_calls"):
        raise BadSample("gets a tool call from the server.")
    if ending not in (*_ENDED, *_CUT):
        raise BadSample(f"gets no whole reply from the server: its finish_reason is {ending}.")
    if not text and ending in _CUT:
        raise BadSample("gets no text from the server, as its reasoning takes all of --max-new-tokens. Raise that.")
    if not (isinstance(text, str) and text):
        raise BadSample(f"gets no text from the server (it ends by {ending}).")
    if not isinstance(reasoning, str | None):
        raise BadSample("gets reasoning from the server that is not text.")
    return Turn("assistant", (text,), extras=(("reasoning_content", reasoning),) if reasoning else ())


def _with_names(prompt: Sample) -> Sample:
    if prompt.objects is None:
        return prompt
    if prompt.objects.boxes:
        raise BadSample("has `objects.bbox` in its prompt, and a server's convention is unknown. Use a local teacher.")
    return filled(prompt, prompt.objects.names, ())


def _message(turn: Turn) -> dict[str, Any]:
    texts = [part for part in turn.parts if isinstance(part, str)]
    content = "".join(texts) if len(texts) == len(turn.parts) else [_part(part) for part in turn.parts]
    calls = [
        {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
        for call in turn.tool_calls
    ]
    return {"role": turn.role, "content": content, **dict(turn.extras), **({"tool_calls": calls} if calls else {})}


def _part(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part.source, tuple):
        raise BadSample("has a video given as frames, which a server does not take. Give a video file.")
    if part.is_clip:
        raise BadSample(f"has a clip of {part}, and a server would take all of it. Cut it, or use a local teacher.")
    with open_media(part) as file:
        content = file.read()
    if part.kind == "image":
        content, media_type = _as_trained(content, decode_image(part))
    else:
        usual = "video/mp4" if part.kind == "video" else "audio/wav"
        media_type = mimetypes.guess_type(str(part.source)[-16:])[0] or usual
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": data_url(content, media_type)}}


def _as_trained(content: bytes, decoded: Image.Image) -> tuple[bytes, str]:
    """Returns the file itself if any decoder gives the pixels that the student will see, and else those as a PNG."""
    with Image.open(io.BytesIO(content)) as image:
        is_plain = image.mode == "RGB" and not image.has_transparency_data
        if is_plain and image.format in ("JPEG", "PNG") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return content, f"image/{image.format.lower()}"
    bare = Image.frombytes("RGB", decoded.size, decoded.tobytes())  # without the original's metadata
    bare.save(png := io.BytesIO(), "PNG")
    return png.getvalue(), "image/png"
