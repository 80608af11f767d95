"""The page of `megamm plan --timeline`, as a browser shows it."""

import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import chromium
from tests.support.launch import command
from tests.support.layouts import FULL, SHARDED, SP, cp, pp, tp

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} &amp; 猫"
# The share of a chart's plot that has each of the page's colours.
COLOURS = """canvas => {
  const top = 24 * devicePixelRatio, left = 68 * devicePixelRatio, counts = {};
  const { data } = canvas.getContext("2d").getImageData(left, top, canvas.width - left, canvas.height - top);
  for (let i = 0; i < data.length; i += 4) {
    const colour = "#" + [0, 1, 2].map(part => data[i + part].toString(16).padStart(2, "0")).join("");
    counts[colour] = (counts[colour] ?? 0) + 4 / data.length;
  }
  const share = kind => counts[getComputedStyle(canvas).getPropertyValue(`--${kind}`)] ?? 0;
  return Object.fromEntries(["forward", "backward"].map(kind => [kind, share(kind)]));
}"""


def test_a_browser_draws_a_step_of_1024_ranks_and_shows_text_as_text(tmp_path, tiny):
    (model := tmp_path / HOSTILE).mkdir(parents=True)
    shutil.copy(tiny("qwen3_vl") / "config.json", model)
    layout = tp(2), SP, pp(2), cp(1), SHARDED, FULL, "--global-batch-size 1024 --seq-length 256"
    cluster = "--gpus 1024 --gpu-memory 80 --top 1 --json --timeline", tmp_path / "new/step.html"
    (output,) = command(tmp_path, "plan", "--hf-model", model, *layout, *cluster).succeeded().outputs
    given = json.loads(output[output.index("{\n") :])["given"]
    with sync_playwright() as playwright:
        page, requests, errors = chromium(playwright).new_page(viewport={"width": 1000, "height": 1600}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "new/step.html").as_uri())
        page.wait_for_selector("body[data-drawn]")

        assert requests == [page.url] and page.locator("img, [onerror]").count() == 0
        assert page.locator("#model").text_content() == str(model) and page.title().endswith(HOSTILE)
        assert float(page.locator("#seconds").text_content()[:-2]) == pytest.approx(given["seconds"], rel=0.01)
        shares = {one.get_attribute("data-kind"): one.inner_text() for one in page.locator("[data-kind]").all()}
        shares = {kind: float(text.split()[-1][:-1]) / 100 for kind, text in shares.items()}
        assert {"towers", "forward", "backward", "transfer"} < shares.keys()
        assert shares["idle"] == pytest.approx(given["idle"], abs=0.001)
        for kind, drawn in page.locator("#all").evaluate(COLOURS).items():
            assert 0.8 * shares[kind] < drawn < shares[kind], "less gaps and margins"

        def point(chart, along, down):
            box = page.locator(chart).bounding_box()
            x, y = box["x"] + 68 + along * (box["width"] - 74), box["y"] + 24 + down * (box["height"] - 24)
            page.mouse.move(x, y)
            return page.locator("#tip").text_content()

        assert page.locator("#replica option").count() == 256
        replica = re.search(r"Stage 1, replica (\d+)", point("#all", 0.5, 0.75))[1]
        page.mouse.down()
        page.mouse.up()
        assert page.locator("#replica").input_value() == replica
        first = 2 * (256 + int(replica))
        assert point("#pipeline", 0.03, 0.75).splitlines() == [
            "Idle: it waits for other ranks",
            f"Stage 1, replica {replica}: ranks {first} to {first + 1}",
        ]
        assert re.match(r"Layers, forward\n.*Micro-batch 0: 256 tokens", point("#pipeline", 0.03, 0.25), re.DOTALL)
        page.mouse.down()
        point("#pipeline", 0.05, 0.25)
        page.mouse.up()
        assert "Micro-batch 0" in point("#pipeline", 0.9, 0.25), "a drag zooms in"
        page.click("#whole")
        assert "Micro-batch 3" in point("#pipeline", 0.9, 0.25)
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not errors
