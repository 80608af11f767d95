"""The page of `megamm predict`, as a browser shows it."""

import json
import re

import pytest
from playwright.sync_api import sync_playwright

from megamm.commands.predict.differences import marked
from tests.support.browser import chromium
from tests.support.conversations import chat, noise_image, noise_sound, write_rows
from tests.support.predicting import predict
from tests.support.recordings import noise_frames, write_video
from tests.support.replies import read_lines

HOSTILE = "</div></script><script>document.title='run'</script><img src=x onerror=\"alert(1)\"> {{ 7*7 }} &amp; 猫"
ARABIC, LONG = "مرحب بعيد \N{RIGHT-TO-LEFT OVERRIDE}", "long" * 9000


def with_replies(output, replies):
    """The lines stay the model's, so the next command scores these without generating."""
    lines = [line | {"prediction": reply} for line, reply in zip(read_lines(output), replies, strict=True)]
    return write_rows(output, lines)


@pytest.mark.parametrize(
    ("text", "other", "wanted"),
    [
        ("the red cat, 12", " the blue cat, 13\n", ["red", "12"]),
        ("我有三只猫", "我有两只猫", ["三"]),
        ("नमस्ते दुनिया", "नमस्ते दुनियो", ["दुनिया"]),
        ("<think>b</think> a\n", "a", []),
    ],
)
def test_the_words_that_differ_are_marked_and_no_text_is_lost(text, other, wanted):
    spans = marked(text, other)
    assert [span.text for span in spans if span.style == "differs"] == wanted
    assert "".join(span.text for span in spans) == text


def test_a_browser_shows_two_models_with_the_worst_rows_first_and_text_as_text(tiny, tmp_path, capsys):
    image, sound = noise_image(tmp_path / "<b>a'\".png", (112, 56)).name, noise_sound(tmp_path / "a.wav", 16_000).name
    write_video(tmp_path / "a.mp4", noise_frames(12))
    rows = [chat("right", "a cat"), chat(HOSTILE, f"a {HOSTILE}", image), chat("hear", ARABIC, sound)]
    rows += [{"question": "see", "answer": LONG, "video": "a.mp4"}, {"question": "open"}, chat("bad", "x", "gone.png")]
    data, model, page_file = write_rows(tmp_path / "rows.jsonl", rows), tiny("qwen2_5_omni"), tmp_path / "page.html"
    flags, a, b = "--on-bad-sample skip --eval-max-new-tokens 1", tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    predict(model, data, a, flags)
    b.write_bytes(a.read_bytes())
    with_replies(a, ["a cat", f"the {HOSTILE}", "مرحب", "", "one way", None])
    with_replies(b, ["a dog", f"a {HOSTILE}", "مرحب", "", "one other", None])
    predict(model, data, a, flags, "--json --html", page_file, "--compare", b)
    cer = json.loads(capsys.readouterr().out.splitlines()[-1])["cer"]

    with sync_playwright() as playwright:
        page, requests = chromium(playwright).new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(page_file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.locator("script, b, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator(".figures td").nth(2).text_content() == f"{cer:.4f}"
        assert [where[-1] for where in page.locator(".where").all_text_contents()] == list("43215")

        video, heard, hostile, _, unscored = page.locator("article").all()
        assert hostile.locator(".question").text_content() == HOSTILE
        assert hostile.locator(".reply").all_text_contents() == [f"the {HOSTILE}", f"a {HOSTILE}"]
        assert hostile.locator("mark").all_text_contents() == ["a", "the"]
        assert hostile.locator("img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [112, 56]
        assert heard.locator(".reference").first.text_content() == ARABIC
        assert heard.locator(".reply").first.evaluate("text => getComputedStyle(text).direction") == "rtl"
        seconds = "async sound => { sound.muted = true; await sound.play(); return sound.duration }"
        assert heard.locator("audio").evaluate(seconds) == pytest.approx(1, abs=0.15)
        assert video.locator("img").count() > 1
        assert video.locator(".reference").first.text_content().endswith("and 16,000 more characters")
        assert unscored.locator("mark").all_text_contents() == ["way", "other"]
        assert "gone.png" in page.locator(".skipped").text_content()

        assert "better than B in 1, worse in 1" in page.locator("#verdicts").inner_text()
        page.check("#worse")
        assert [article.is_visible() for article in (video, heard, hostile)] == [False, False, True]

    predict(model, data, a, flags, "--html", page_file, "--html-rows 2 --html-worst lowest")
    assert re.findall(r'class="where">.*?(\d)</bdi>', page_file.read_text()) == ["1", "2"]
    assert "The worst 2 of 5 rows" in page_file.read_text()
