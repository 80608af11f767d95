"""The page of `megamm inspect`, as a browser shows it."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import chromium
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.labels import dialogue
from tests.support.launch import command
from tests.support.recordings import noise_frames, write_video

HOSTILE = "</div><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} &amp; 猫"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    noise_image(folder / "a.png", (112, 56))
    write_video(folder / "a.mp4", noise_frames(20))
    (folder / "half.jpg").write_bytes(noise_image(folder / "half.jpg", (90, 90)).read_bytes()[:2000])
    shown = [chat(HOSTILE, f"a {HOSTILE}", "a.png"), dialogue("what", "a dog", video="a.mp4")]
    write_rows(folder / "<b>few.jsonl", [*shown, chat("what", "a", "<i>absent.png")])
    last = [chat("what", "a cat " * 200), chat("what", "a", "half.jpg"), {"colour": "red"}]
    write_rows(folder / "many.jsonl", [chat("what", "a cat")] * 2100 + last)
    return folder


def inspect(folder, tiny, name, *flags):
    data = ("--train-data-path", 1, folder / "<b>few.jsonl", 3, folder / "many.jsonl")
    model = ("--hf-model", tiny("qwen2_5_vl"), "--seq-length 300 --no-shuffle")
    return command(folder, "inspect", *model, *data, "--output", folder / name, *flags)


def test_without_all_it_examines_the_start_of_each_source(folder, tiny):
    (output,) = inspect(folder, tiny, "start.html", "--lr 1e-4 --train-iters 9 --num-workers 0").succeeded().outputs
    assert "train: 2,051 of 2,106 rows examined; 1 bad, 0 over-long" in output


def test_the_output_is_never_a_data_file(folder, tiny):
    inspect(folder, tiny, "many.jsonl").refused("--output", "ends in .html")


def test_a_browser_shows_tokens_media_figures_and_every_problem_with_text_as_text(folder, tiny):
    (output,) = inspect(folder, tiny, "all.html", "--all --on-long-sample skip").succeeded().outputs
    assert "train: 2,106 of 2,106 rows examined; 3 bad, 1 over-long" in output
    with sync_playwright() as playwright:
        page, requests = chromium(playwright).new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "all.html").as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.locator("script, b, i, [onerror]").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        first, second = page.locator("article").all()[:2]
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        wanted = f"<|im_start|>user\n{image}{HOSTILE}<|im_end|>\n<|im_start|>assistant\na {HOSTILE}<|im_end|>\n"
        assert first.locator(".tokens").text_content() == wanted
        assert "".join(first.locator(".supervised").all_text_contents()) == f"a {HOSTILE}<|im_end|>"
        assert first.locator(".media").get_attribute("data-repeats") == "8"
        widths = "images => images.map(image => image.naturalWidth)"
        assert [one.locator("img").evaluate_all(widths) for one in (first, second)] == [[112], [64] * 4]

        rows = [row.locator("td").all_text_contents() for row in page.locator(".problems tr").all()[1:]]
        assert [(where.rpartition("/")[2], action) for where, action, _ in rows] == [
            ("<b>few.jsonl, line 3", "ends the run"),
            ("many.jsonl, line 2101", "skipped"),
            ("many.jsonl, line 2102", "ends the run"),
            ("many.jsonl, line 2103", "ends the run"),
        ]
        assert page.locator(".sources td:nth-child(5)").all_text_contents() == ["25.0%", "75.0%"]
        counts = [chart.locator("td:nth-child(2)").all_text_contents() for chart in page.locator(".chart").all()]
        lengths, media, packs = (sum(int(count.replace(",", "")) for count in chart) for chart in counts)
        assert (lengths, media) == (2104, 3)
        assert page.locator("dt:text-is('Packs') + dd").text_content() == str(packs)
