"""Training in plain transformers and torch, one unpadded sample at a time. It imports nothing from megamm."""

import functools
import inspect
import itertools
import json
import sys
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoProcessor,
    Qwen2_5OmniForConditionalGeneration,
)

from tests.support import plain_muon

END_TOKENS = ("<end_of_utterance>", "<|im_end|>", "</s>", "<end_of_turn>", "<hy_Assistant>", "<|user|>")
NEVER_TRAINED = ("expert_bias", "audio_tower.embed_positions.weight")  # as their classes have it


@dataclass
class Step:
    loss: float
    grad_norm: float
    gradients: dict  # after clipping
    tokens: int
    supervised_tokens: int


def auto_class(config):
    if hasattr(config, "thinker_config") or config.model_type == "moss_transcribe_diarize":
        return AutoModelForMultimodalLM
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load_model(folder, **options):
    """Experts run one by one: torch's grouped product takes no odd widths."""
    config = AutoConfig.from_pretrained(folder)
    if hasattr(config, "thinker_config"):
        options.setdefault("enable_audio_output", False)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):  # SDPA would drop the cap.
        options.setdefault("attn_implementation", "eager")
    auto = auto_class(config)
    if config.model_type == "qwen2_5_omni" and options.get("output_loading_info"):  # Its own loader fails on that.
        auto = super(Qwen2_5OmniForConditionalGeneration, Qwen2_5OmniForConditionalGeneration)
    loaded = auto.from_pretrained(folder, experts_implementation="eager", **options)
    with_torch_functions(loaded[0] if options.get("output_loading_info") else loaded)
    return loaded


def with_torch_functions(model):
    """Linear attention as the model's file writes it. transformers would take `fla`'s, which megamm uses too."""
    for net in (module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")):
        names = vars(sys.modules[type(net).__module__])
        for name in [name for name in names if name.endswith(("_gated_delta_rule", "conv1d_fn", "conv1d_update"))]:
            function = names[name]
            if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it
                function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
            names[name] = inspect.unwrap(function)
    return model


def component(name):
    if "audio_tower" in name:
        return "projector" if "audio_tower.proj" in name else "audio"
    if any(part in name for part in ("connector", "merger", "multi_modal_projector", "downsample", "image_newline")):
        return "projector"
    return "vision" if any(part in name for part in ("vision_model", "visual", "vision_tower")) else "language"


def as_taken(processor, messages):
    """The templates of language models take every message as a string, and those of two families their replies."""
    roles = ["assistant"] if type(processor).__name__.startswith(("Glm", "HunYuan")) else []
    roles = roles if hasattr(processor, "tokenizer") else ["system", "user", "assistant"]
    return [
        {**one, "content": "".join(part["text"] for part in one["content"])} if one["role"] in roles else one
        for one in messages
    ]


def closed(processor):
    """GLM stops at the token that opens the user's turn."""
    return {"chat_template": processor.chat_template + "<|user|>"} if "Glm" in type(processor).__name__ else {}


def encode(processor, messages, **settings):
    """A reply runs from the end of its generation prompt through the next end token, or to the end of its text."""
    tokenizer = getattr(processor, "tokenizer", processor)
    messages = as_taken(processor, messages)

    def tokenize(messages, **options):
        if tokenizer is not processor:
            options["processor_kwargs"] = dict(settings)
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)

    inputs = tokenize(messages, **closed(processor))
    ids = inputs["input_ids"][0].tolist()
    ends = {tokenizer.get_added_vocab().get(token) for token in END_TOKENS} - {None}
    labels = torch.full_like(inputs["input_ids"], -100)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = tokenize(messages[:index], add_generation_prompt=True)["input_ids"][0].tolist()
            while ids[: len(prompt)] != prompt:  # A prompt may open a think block that this reply lacks.
                assert tokenizer.decode(prompt.pop()).strip() in ("<think>", "</think>", "")
            if ends:
                stop = next(place for place in range(len(prompt), len(ids)) if ids[place] in ends) + 1
            else:
                stop = tokenize(messages[: index + 1])["input_ids"].shape[1]
            labels[0, len(prompt) : stop] = inputs["input_ids"][0, len(prompt) : stop]
    return {**inputs, "labels": labels}


def with_prompt_labels(processor, sample):
    """As EasyDistill's collator labels a sample of Qwen2.5-VL: all but the image's tokens and the two around them."""
    media = processor.tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    labels = sample["input_ids"].masked_fill(torch.isin(sample["input_ids"], torch.tensor(media)), -100)
    labels[0, 0] = -100
    return {**sample, "labels": labels}


@functools.lru_cache(maxsize=16)
def load_samples(model, data, processor_kwargs="{}"):
    processor = AutoProcessor.from_pretrained(model, **json.loads(processor_kwargs))
    samples = []
    for line in Path(data).read_text().splitlines():
        messages = json.loads(line)["messages"]
        for part in (part for message in messages for part in message["content"] if "image" in part):
            part["image"] = Image.open(Path(data).parent / part["image"]).convert("RGB")
        for part in (part for message in messages for part in message["content"] if "audio" in part):
            with wave.open(str(Path(data).parent / part["audio"])) as file:
                part["audio"] = np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 2**15
        samples.append(encode(processor, messages))
    return samples


def weighted_losses(model, samples, normalization="token"):
    """Terms that add up to the loss of `samples`. A number as `normalization` is that of a micro-batch's samples."""
    if isinstance(normalization, int):
        micro_batches = list(itertools.batched(samples, normalization))
        for micro_batch in micro_batches:
            yield sum(weighted_losses(model, micro_batch)) / len(micro_batches)
        return
    counts = [int((sample["labels"][0, 1:] != -100).sum()) for sample in samples]
    for sample, count in zip(samples, counts, strict=True):
        inputs = {name: value for name, value in sample.items() if name != "labels"}
        # In fp32, torch's softmax over a real vocabulary is itself 1.5e-4 off in one of SmolVLM's gradients.
        logits = getattr(model, "thinker", model)(**inputs, use_cache=False).logits[0, :-1].double()
        summed = torch.nn.functional.cross_entropy(logits, sample["labels"][0, 1:], reduction="sum")
        yield {
            "token": summed / sum(counts),
            "sample": summed / count / len(samples),
            "sqrt": summed / count**0.5 / sum(other**0.5 for other in counts),
        }[normalization]


def sum_of_squares(tensor):
    """In fp64, and in parts that stay in the cache."""
    return sum(float(part.double().square().sum()) for part in tensor.reshape(-1).split(2**15))


@torch.no_grad()
def evaluate(model, samples, normalization="token"):
    return float(sum(weighted_losses(model.eval(), samples, normalization)))


def train(
    folder,
    samples,
    samples_per_step,
    *,
    lr=1e-3,
    schedule=lambda step: 1.0,
    optimizer="adam",
    clip=1.0,
    weight_decay=0.1,
    no_decay=(),
    frozen=(),
    rates=None,
    normalization="token",
    dtype=torch.float32,
    keep_gradients=None,
    muon=None,
    moments=torch.float32,
):
    """Returns the steps and the trained model. Samples come in order, and start over at the end.

    In bf16 the optimizer updates fp32 copies of the weights, as mixed-precision training does. `muon` has its settings.
    """
    model = load_model(folder, dtype=dtype).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = component(name) not in frozen and not name.endswith(NEVER_TRAINED)
    working = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained = {name: parameter.detach().float().clone() for name, parameter in working.items()}
    groups = [
        {
            "params": [parameter],
            "lr": (rates or {}).get(name.split(".")[-2]) or (rates or {}).get(component(name), lr),
            "weight_decay": weight_decay * (parameter.ndim > 1 and not any(part in name for part in no_decay)),
        }
        for name, parameter in trained.items()
    ]
    if muon is not None:
        routers = (muon := dict(muon)).pop("routers", True)
        for name, group in zip(trained, groups, strict=True):
            group["muon"] = plain_muon.takes(model, name, routers)
        update = plain_muon.PlainMuon(groups, **muon)
    else:
        update = torch.optim.AdamW(groups, eps=1e-5) if optimizer == "adam" else torch.optim.SGD(groups, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(update, schedule)

    steps, stream = [], itertools.cycle(samples)
    for count in samples_per_step:
        batch, loss = list(itertools.islice(stream, count)), 0.0
        for parameter in working.values():
            parameter.grad = torch.zeros_like(parameter)  # as in Megatron, an unused parameter still takes a step
        for term in weighted_losses(model, batch, normalization):
            loss += term.item()
            if term.requires_grad:
                term.backward()
        for name, parameter in trained.items():
            parameter.grad = working[name].grad.float()
        norm = sum(sum_of_squares(parameter.grad) for parameter in trained.values()) ** 0.5
        if clip and norm > clip:
            for parameter in trained.values():
                parameter.grad *= clip / (norm + 1e-6)
        keep = keep_gradients is None or len(steps) + 1 in keep_gradients
        gradients = {name: parameter.grad for name, parameter in trained.items() if keep}
        tokens = sum(sample["input_ids"].numel() for sample in batch)
        supervised = sum(int((sample["labels"] != -100).sum()) for sample in batch)
        steps.append(Step(loss, norm, gradients, tokens, supervised))
        update.step()
        scheduler.step()
        for state in update.state.values():
            for moment in state.keys() & {"exp_avg", "exp_avg_sq"}:
                state[moment] = state[moment].to(moments).float()
        for name, parameter in trained.items():
            working[name].data.copy_(parameter)
    return steps, model
