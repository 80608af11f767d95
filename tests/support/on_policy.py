"""On-policy distillation by plain `generate`, TRL's divergence and torch's Adam. It imports nothing from megamm."""

import hashlib
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, GenerationConfig
from trl.experimental.gkd import GKDTrainer

from tests.support.parity import assert_close_per_tensor

SEED, WRITTEN = 3, (True, False, True)  # which steps that seed gives to the student, at a share of 0.5
MOST, LENGTH, RATIO, SOFTENING, LR = 7, 140, 0.7, 2, 3e-3
STEPS = range(1, len(WRITTEN) + 1)
BASE = (
    f"--no-shuffle --seq-length {LENGTH} --global-batch-size 4 --train-iters {len(WRITTEN)} --num-workers 0 "
    f"--lr {LR} --lr-decay-style constant --adam-eps 1e-4 --weight-decay 0 --clip-grad 0 --seed {SEED} "
    f"--kd-ratio {RATIO} --kd-temperature {SOFTENING} --kd-on-policy 0.5 --kd-max-new-tokens {MOST} "
    "--kd-generate-rows 3"
)
_BETAS = {"forward-kl": 0, "jsd": 0.5, "reverse-kl": 1}
_BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "labels")


def _seed(*facts):
    return int(hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32], 16) % 2**31


def _inputs(sample):
    return {name: x for name, x in sample.items() if name != "labels"}


def question_of(sample):
    """Cuts off the last reply. A document has none."""
    supervised = sample["labels"][0] != -100
    start = int((supervised[1:] & ~supervised[:-1]).nonzero()[-1]) + 1
    return {name: x[:, :start] if name in _BY_TOKEN else x for name, x in sample.items()} if start > 1 else None


def answered(question, reply):
    further = {"input_ids": reply, "attention_mask": torch.ones_like(reply), "mm_token_type_ids": 0 * reply}
    sample = {name: torch.cat([x, further[name]], 1) if name in further else x for name, x in question.items()}
    return sample | {"labels": torch.cat([torch.full_like(question["labels"], -100), reply], 1)}


def _logits(model, sample):
    return model(**_inputs(sample), use_cache=False).logits[0, :-1][sample["labels"][0, 1:] != -100]


class PlainStudent:
    def __init__(self, folder, student, teacher, kind="forward-kl", temperature=1.0, length=LENGTH, power=1):
        """A sample weighs its supervised tokens to that `power`."""
        self.student, self.teacher, self.kind, self.length, self.power = student, teacher, kind, length, power
        own, theirs = (model.config.get_text_config().vocab_size for model in (student, teacher))
        self.shared, tokenizer = min(own, theirs), AutoTokenizer.from_pretrained(folder)
        self.ends = [*GenerationConfig.from_pretrained(folder).eos_token_id, tokenizer.get_vocab()["<|im_end|>"]]
        never = [*tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"]), *range(self.shared, own)]
        drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        self.settings = {"eos_token_id": self.ends, "suppress_tokens": never, **drawing}

    def reply(self, step, row, question):
        start = question["input_ids"].shape[1]
        torch.manual_seed(_seed(_seed(SEED, step), row))
        most = min(MOST, self.length - start)
        return self.student.generate(**_inputs(question), **self.settings, max_new_tokens=most)[:, start:]

    def step(self, step, rows):
        """`rows` are (number, (the student's sample, the teacher's)). Returns the figures of a metrics line."""
        losses, divergences, labelled, unended, tokens = [], [], [], [], 0
        for row, pair in rows:
            if is_written := WRITTEN[step - 1] and question_of(pair[0]) is not None:
                reply = self.reply(step, row, question_of(pair[0]))
                pair = [answered(question_of(sample), reply) for sample in pair]
                unended.append(int(reply[0, -1]) not in self.ends)
            ours, theirs = _logits(self.student, pair[0]), _logits(self.teacher, pair[1]).detach()
            cut = ours[:, : self.shared], theirs[:, : self.shared]
            terms = GKDTrainer.generalized_jsd_loss(*cut, None, _BETAS[self.kind], SOFTENING, reduction="none")
            divergences.append(terms.sum(1))
            losses.append(SOFTENING**2 * terms.sum(1))
            if not is_written:
                labelled.append(F.cross_entropy(ours, pair[0]["labels"][pair[0]["labels"] != -100], reduction="none"))
                losses[-1] = (1 - RATIO) * labelled[-1] + RATIO * losses[-1]
            tokens += pair[0]["input_ids"].numel()
        return {
            "loss": self._mean(losses),
            "distill_loss": self._mean(divergences).item(),
            "ce_loss": self._mean(labelled).item() if labelled else None,
            "tokens": tokens,
            "supervised_tokens": sum(map(len, losses)),
            "on_policy": len(unended) / len(rows),
            "unended_replies": sum(unended) / len(unended) if unended else None,
        }

    def _mean(self, of_samples):
        weights = [len(x) ** self.power for x in of_samples]
        return sum(weight * x.mean() for weight, x in zip(weights, of_samples, strict=True)) / sum(weights)


def assert_trains_alike(run, plain, pairs, parameters):
    """The weights move, so a reply from those of an earlier step would show."""
    rows, optimizer = itertools.cycle(enumerate(pairs)), torch.optim.Adam(parameters.values(), LR, eps=1e-4)
    for step, line in zip(STEPS, run.steps, strict=True):
        wanted = plain.step(step, list(itertools.islice(rows, line["samples"])))
        gradients = torch.autograd.grad(wanted["loss"], list(parameters.values()), materialize_grads=True)
        wanted["loss"] = wanted["loss"].item()
        for name, value in wanted.items():
            assert line[name] == (None if value is None else pytest.approx(value, rel=1e-5)), (step, name)
        assert_close_per_tensor(run.gradients(step), dict(zip(parameters, gradients, strict=True)), 1e-4, 1e-6)
        for parameter, gradient in zip(parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
