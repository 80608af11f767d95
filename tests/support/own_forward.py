"""Tiny models of any type, and plain transformers' training of them: its processor, its `forward` and its logits."""

import itertools
import json

import torch
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import FSDPModule

from tests.support.oracle import Step
from tools.census.inputs import Row, encode
from tools.census.model_types import auto_class

LR = 1e-3
HAS_FSDP = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def load(folder):
    auto = auto_class(json.loads((folder / "config.json").read_text())["model_type"])
    model, info = auto.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model.eval()  # which keeps batch normalisation's statistics


def samples_of(folder, model):
    """The inputs of each row of the folder's data, and the place of its reply's tokens."""
    processor, samples = transformers.AutoProcessor.from_pretrained(folder), []
    tokenizer = getattr(processor, "tokenizer", processor)
    rows = [json.loads(line) for line in (folder / "data/train.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        kind, (reply,) = row["messages"][0]["content"][0]["type"], row["messages"][1]["content"]
        inputs = encode(model, processor, Row(folder / "data", kind, 2 * number // len(rows)))
        del inputs["labels"]
        ids, wanted = inputs["input_ids"][0].tolist(), tokenizer.encode(reply["text"], add_special_tokens=False)
        start = next(place for place in range(len(ids)) if ids[place : place + len(wanted)] == wanted)
        samples.append((inputs, slice(start, start + len(wanted) + 1)))  # with the end token
    return samples


def train(folder, samples_per_step, frozen=(), stepping_by=None, bias_rate=0):
    """Returns each step, and the trained model. `frozen` are parts of parameters' names.

    `stepping_by(step)` gives the gradients for the update, in place of those that are returned. Adam magnifies
    rounding, and two plain runs whose weights differ by 1e-7 differ by 2e-3 in their second step's gradients.
    After each step, the routers' biases move by `bias_rate` toward an even load.
    """
    model, steps = load(folder), []
    trained = {name: x for name, x in model.named_parameters() if not any(part in name for part in frozen)}
    optimizer = torch.optim.AdamW(trained.values(), lr=LR, eps=1e-5, weight_decay=0)
    stream = itertools.cycle(samples_of(folder, model))
    chosen = {block: [] for block in model.modules() if bias_rate and hasattr(block, "experts")}
    for block, choices in chosen.items():
        block.experts.register_forward_pre_hook(lambda _, args, choices=choices: choices.append(args[1].flatten()))
    for count in samples_per_step:
        samples, losses = list(itertools.islice(stream, count)), []
        for inputs, reply in samples:
            logits = model(**inputs, use_cache=False).logits[0, reply.start - 1 : reply.stop - 1]
            losses.append(F.cross_entropy(logits, inputs["input_ids"][0, reply], reduction="none"))
        loss = torch.cat(losses).mean()
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        update = stepping_by(len(steps) + 1) if stepping_by else dict(zip(trained, gradients, strict=True))
        for name, parameter in trained.items():
            parameter.grad = update[name]
        steps.append(
            Step(
                loss=loss.item(),
                grad_norm=float(torch.stack([x.double().norm() for x in gradients]).norm()),
                tokens=sum(inputs["input_ids"].shape[1] for inputs, _ in samples),
                supervised_tokens=sum(map(len, losses)),
                gradients=dict(zip(trained, gradients, strict=True)),
            )
        )
        optimizer.step()
        for block, choices in chosen.items():
            bias = block.gate.e_score_correction_bias
            counts = torch.cat(choices).bincount(minlength=len(bias))
            bias += bias_rate * torch.sign(counts.double().mean() - counts).float()
            choices.clear()
    return steps, model
