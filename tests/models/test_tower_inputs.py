"""Each family's tower with its sizes on the host, and with its layers replaced by a record."""

import dataclasses
import functools
import operator

import pytest
import torch

from megamm.data.encoding.encoder import Encoder
from megamm.data.sample import Media
from megamm.errors import UserError
from megamm.families.skeleton import build_skeleton
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.models.towers.replay import TowerReplay
from tests.support import oracle
from tests.support.conversations import noise_image

GRIDS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen2_5_omni", "hunyuan_vl"]


@pytest.fixture
def tower(tiny, tmp_path):
    def build(name):
        source = open_source(str(tiny(name)))
        encoder = Encoder(load_processor(source), source.family, source.skeleton)
        return source, encoder, encoder.media.tower_inputs(Media("image", noise_image(tmp_path / "a.png", (120, 70))))

    return build


def features(family, model, inputs):
    method, backbone = family.modalities["image"].features, model.get_submodule(family.backbone)
    run = getattr(backbone, method) if isinstance(method, str) else functools.partial(method, backbone)
    output = run(**inputs, return_dict=True)
    streams = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
    return torch.cat([item.flatten() for stream in streams for item in stream])


@pytest.mark.parametrize("name", [*GRIDS, "llava_onevision"])
def test_a_tower_reads_no_value_from_the_device(tower, name):
    """The meta device has none to give."""
    source, encoder, inputs = tower(name)
    encode = functools.partial(features, source.family, build_skeleton(source.config).to("meta"))
    on_device, on_host = encoder.media.placed_inputs(inputs, ahead=True)
    assert encode({key: x.to("meta") for key, x in on_device.items()} | on_host).is_meta
    with pytest.raises(RuntimeError, match=r"(?i)meta"):
        encode({key: x.to("meta") for key, x in inputs.items()})


@pytest.mark.parametrize("name", ["smolvlm", "idefics3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_get_the_stock_features_also_once_their_positions_are_known(tiny, tower, name, dtype):
    (source, _, inputs), model = tower(name), oracle.load_model(tiny(name)).to(dtype)
    wanted = torch.cat([item.flatten() for item in model.get_image_features(**inputs, return_dict=True).pooler_output])
    for _ in range(2):
        torch.testing.assert_close(features(source.family, model, inputs), wanted, rtol=0, atol=0)


def with_frozen_tower(folder):
    model = oracle.load_model(folder).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = oracle.component(name) == "projector"
    return model, [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    "name", [*GRIDS, "glm4v", "smolvlm", "llava", "llava_onevision", "internvl", "gemma3", "vipllava", "mistral3"]
)
def test_a_record_gives_the_features_and_gradients_of_a_projector_that_has_since_changed(tiny, tower, name):
    """It is made from the inputs that a GPU gets."""
    (source, encoder, inputs), (model, projector) = tower(name), with_frozen_tower(tiny(name))
    replay, encode = TowerReplay(model, source.family), functools.partial(features, source.family, model)
    with torch.no_grad():  # as in validation
        _, record = replay.record("image", encode, operator.or_(*encoder.media.placed_inputs(inputs, ahead=True)))
        for parameter in projector:
            parameter += 0.1 * torch.randn_like(parameter)
    results = replay.replay(encode, record), encode(inputs)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    gradients = (torch.autograd.grad(x.square().sum(), projector, materialize_grads=True) for x in results)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_features_that_go_round_the_projector_are_refused(tiny, tower):
    (source, _, inputs), (model, _) = tower("qwen3_vl"), with_frozen_tower(tiny("qwen3_vl"))
    components = {**source.family.components, "projector": ("model.visual.merger",)}  # without deepstack's
    replay = TowerReplay(model, dataclasses.replace(source.family, components=components))
    with pytest.raises(UserError, match="depend on more than its projector's inputs"):
        replay.record("image", functools.partial(features, source.family, model), inputs)
