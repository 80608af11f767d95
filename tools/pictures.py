"""Takes the README's pictures of `megamm inspect` and of the timeline, with Chromium: `python -m tools.pictures`."""

import contextlib
import io
import json
import random
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import Page, sync_playwright

from benchmarks.shapes import true_config
from megamm.commands.main import main as megamm

ROOT = Path(__file__).resolve().parents[1]
_WIDTH = 1000
_SHAPES = {"triangle": 3, "square": 4, "hexagon": 6}
_COLOURS = ("red", "green", "blue", "orange", "purple")


def _drawing(number: int) -> dict[str, object]:
    """Returns a row that asks where each shape of a new drawing is."""
    chance = random.Random(number)
    count = chance.randint(2, 5)
    image = Image.new("RGB", (160 * count, 160), "white")
    messages, names, boxes = [], [], []
    for place, colour in enumerate(chance.sample(_COLOURS, count)):
        shape, x, y, radius = chance.choice(list(_SHAPES)), 160 * place + 80, chance.randint(60, 100), 50
        ImageDraw.Draw(image).regular_polygon((x, y, radius), _SHAPES[shape], fill=colour)
        names.append(f"{colour} {shape}")
        boxes.append([x - radius, y - radius, x + radius, y + radius])
        messages.append({"role": "user", "content": f"{'' if place else '<image>'}Where is the <ref-object>?"})
        messages.append({"role": "assistant", "content": "It is at <bbox>."})
    if number != 57:  # The page is to show a bad row too.
        image.save(f"{number}.png")
    return {"messages": messages, "images": [f"{number}.png"], "objects": {"ref": names, "bbox": boxes}}


def _write_pages() -> None:
    Path("shapes.jsonl").write_text("".join(json.dumps(_drawing(number)) + "\n" for number in range(400)))
    data = "--train-data-path shapes.jsonl --seq-length 2048 --max-pixels 262144 --on-bad-sample skip"
    megamm(f"inspect --hf-model HuggingFaceTB/SmolVLM-256M-Instruct {data} --output inspect.html".split())

    true_config("Qwen/Qwen2.5-VL-72B-Instruct").save_pretrained("Qwen2.5-VL-72B")
    cluster = "--hf-model Qwen2.5-VL-72B --gpus 64 --gpu-memory 80 --top 1 --timeline timeline.html"
    megamm(["plan", "--config", str(ROOT / "examples/qwen2_5_vl/72b.yaml"), *cluster.split()])


def _take(page: Page, name: str, first: str, last: str) -> None:
    """Saves the page's whole width, from the element that `first` selects to the one that `last` does."""
    page.goto(Path(f"{name}.html").resolve().as_uri())
    top = page.locator(first).first.evaluate("element => element.getBoundingClientRect().top") - 10
    bottom = page.locator(last).first.evaluate("element => element.getBoundingClientRect().bottom") + 10
    picture = Image.open(io.BytesIO(page.screenshot(clip={"x": 0, "y": top, "width": _WIDTH, "height": bottom - top})))
    picture.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(ROOT / f"docs/pictures/{name}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_pages()
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            tab = browser.new_page(viewport={"width": _WIDTH, "height": 2000})
            _take(tab, "inspect", "h3:has-text('Bad and over-long')", "article")
            _take(tab, "timeline", "h1", "canvas")
