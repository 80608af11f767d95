"""Writes a folder of stored files with whichever megamm is on the path. README.md says when and how."""

import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import megamm
import pretrain_draft
import pretrain_vlm
from megamm.commands.label import command as label
from megamm.commands.label.output import Output
from megamm.families.skeleton import build_random
from tests.support.conversations import chat, noise_image, write_conversations
from tests.support.launch import command, launch, train, words
from tests.support.tiny_models import grids

# An adapter's checkpoint names its base by an absolute path or by a Hub name. Only a name belongs to no machine.
BASE = "stored/model"
COMMON = (
    "--seq-length 96 --global-batch-size 2 --num-workers 0 --on-bad-sample skip --max-skipped-fraction 0.2 "
    "--train-iters 7 --lr 1e-2 --lr-warmup-iters 3 --lr-decay-style cosine --adam-eps 1e-5 --weight-decay 0.1"
)
SAVED_STEP = 2  # in the middle of the first epoch; the last step is in the second
CHECKPOINTS = {
    "full": (pretrain_vlm, 2, "--use-distributed-optimizer"),
    "lora": (pretrain_vlm, 1, "--lora-rank 2"),
    "draft": (pretrain_draft, 1, "--draft-layers 1 --draft-block-size 4 --draft-taps 0 --draft-anchors 3"),
}
VALIDATION = f"--valid-data-path data/rows.jsonl --eval-interval {SAVED_STEP} --keep-best-checkpoint"
DISTILLING = "--kd-temperature 2 --kd-ratio 0.7"
FIELDS = ("iteration", "samples", "tokens", "supervised_tokens", "skipped_rows", "lr", "loss", "grad_norm")


def write_model(folder):
    """Qwen3-VL, smaller than the other tests' since a checkpoint holds it three times over."""
    config, processor = grids.qwen3_vl(num_hidden_layers=2, intermediate_size=16)
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 4}
    config.vision_config.update({**tower, "deepstack_visual_indexes": []})
    processor.image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 32 * 32}
    )
    processor.chat_template = grids.qwen2_5_vl()[1].chat_template
    torch.manual_seed(0)
    model = build_random(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_data(folder):
    """The first row's image is missing, so that there is a row to skip."""
    folder.mkdir()
    path = write_conversations(folder / "rows.jsonl", (1, 0, 2, 0, 1, 0, 0, 0) * 2)
    path.write_text(json.dumps(chat("what", "a cat", "missing.png")) + "\n" + path.read_text())
    for number, image in enumerate(sorted(folder.glob("*.png"))):
        noise_image(image, (16 + 2 * number, 30 - 2 * number), number)


def publish_offline(model, cache):
    """Lets the ranks find `model` under the name BASE, with no network."""
    repository, revision = cache / f"models--{BASE.replace('/', '--')}", "0" * 40
    shutil.copytree(model, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    os.environ.update(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="1")


def numbers(run):
    return [{field: line[field] for field in FIELDS} for line in run.succeeded().steps]


def run_script(script_main, flags, folder):
    """A manifest lists its run's flags, to which `train` would add the absolute paths of its logs."""
    script_main(flags)


def write_checkpoint(name, scratch):
    script, ranks, own = CHECKPOINTS[name]
    inputs = f"--hf-model {BASE} --train-data-path data/rows.jsonl {COMMON} {own}"
    stop = f"--save {name} --exit-interval {SAVED_STEP} {VALIDATION if name == 'full' else ''}"
    launch(functools.partial(run_script, script.main, words(inputs, stop)), scratch, ranks).succeeded()
    (Path(name) / "megatron.log").unlink()
    Path("skipped-samples.jsonl").unlink()
    command(scratch, f"export --load {name} --output exports/{name}").succeeded()
    steps = numbers(train(scratch, inputs, f"--load {name}", ranks=ranks, main=script.main))
    return {"script": script.__name__, "ranks": ranks, "flags": f"{COMMON} {own}", "steps": steps}


def write_logits(scratch):
    """The teacher is the trained model."""
    labelling = "--teacher-model exports/full --data-path data/rows.jsonl --output logits"
    command(scratch, "label", labelling, "--top-k 4 --kd-temperature 2 --on-bad-sample skip").succeeded()
    Path("logits/.lock").unlink(missing_ok=True)
    inputs = f"--hf-model {BASE} --train-data-path data/rows.jsonl --teacher-logits logits"
    run = train(scratch, inputs, COMMON, DISTILLING, "--skipped-file skipped-samples.jsonl")
    return {"flags": f"{COMMON} {DISTILLING}", "steps": numbers(run)}


def label_one_round(flags, folder):
    def add_and_stop(self, *rows, add=Output.add):
        add(self, *rows)
        raise SystemExit

    Output.add = add_and_stop
    label.run(flags)


def write_unfinished(scratch):
    flags = "--teacher-model model --data-path data/rows.jsonl --output unfinished --micro-batch-size 1"
    flags += " --generate --top-k 4 --max-new-tokens 3 --on-bad-sample skip"
    launch(functools.partial(label_one_round, words(flags)), scratch)
    Path("unfinished/.lock").unlink(missing_ok=True)
    for part in Path("unfinished/.parts").glob("*"):  # Replies name their media by absolute paths.
        part.write_text(part.read_text().replace(f"{Path.cwd()}/", "../"))


def main(folder):
    print(f"writing with {megamm.__file__}")
    folder.mkdir()
    os.chdir(folder)  # The files then hold only relative paths.
    with tempfile.TemporaryDirectory() as scratch:
        write_model("model")
        write_data(Path("data"))
        publish_offline("model", Path(scratch))
        expected = {name: write_checkpoint(name, scratch) for name in CHECKPOINTS}
        expected["logits"] = write_logits(scratch)
        write_unfinished(scratch)
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
