"""What megamm must be told about a model as a whole. decoder_plan.py is about its text layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, get_args

import torch

from megamm.config.steps import Component
from megamm.families.boxes import BoxFormat
from megamm.families.shrink import shrink_tower

COMPONENTS = get_args(Component)


@dataclass(frozen=True)
class MediaPlan:
    """What the processor will make of one media item, worked out from its header alone."""

    text: str  # what the template's placeholder expands to
    patches: int  # rows that the tower processes
    attended: int  # query-key pairs in an average tower layer
    geometry: Mapping[str, torch.Tensor] = field(default_factory=dict)  # what positions depend on
    stem: int = 0  # multiply-adds in the convolutions that make an audio tower's rows
    slices: int = 1  # of a video's time, each with as many features, that the tower encodes apart from each other


@dataclass(frozen=True)
class VideoCut:
    """How a run of a video's slices gets the features that it has in the whole video."""

    # (processor, the arguments of its call for the run's frames, the whole video's header and plan, whether the run
    # is the last) -> its output.
    process: Callable[..., Mapping[str, Any]] = lambda processor, arguments, *whole: processor(**arguments)
    frames_a_slice: Callable[[Any], int] = lambda processor: 1
    closing_rows: int = 0  # features after the last slice's


@dataclass(frozen=True)
class Modality:
    """How one kind of media reaches the decoder. The defaults are Hugging Face's conventions for images."""

    # (processor, config, header). A video's header is a `VideoMetadata` whose frames are already chosen.
    plan: Callable[[Any, Any, Any], MediaPlan]
    inputs: tuple[str, ...] = ("pixel_values",)  # what the tower takes of the processor's output or the geometry
    concat_dim: int = 0  # several items' inputs join along it, and are padded with zeros along the others
    token: str = "image_token"  # names the placeholder on the processor
    fills: str | int | None = None  # the name or id of the token that features replace, if not the placeholder
    # Runs tower and projector: a method of the backbone, or a function of it and the inputs.
    features: str | Callable[..., Any] = "get_image_features"
    opens: str | None = None  # names the token before the placeholder, if positions are found by counting those
    # (processor, header) -> more arguments for the call that processes this item.
    options: Callable[[Any, Any], dict[str, Any]] = lambda processor, header: {}
    # (processor, the plan of a video's frames, that of its sound) -> what the placeholder expands to with both.
    interleave: Callable[[Any, MediaPlan, MediaPlan], str] | None = None
    frame: tuple[str, str] | None = None  # names two tokens around the placeholder that the plan's text replaces too
    among_others: "Modality | None" = None  # plans and processes an item that is not the only one of its kind
    # (processor, the arguments of its call for one item) -> its output.
    process: Callable[[Any, dict[str, Any]], Mapping[str, Any]] = lambda processor, arguments: processor(**arguments)
    cut: VideoCut = VideoCut()  # how several ranks share a video whose plan has `slices`

    def placeholder(self, processor: Any) -> str:
        names = (self.frame[0], self.token, self.frame[1]) if self.frame else (self.token,)
        return "".join(attrgetter(name)(processor) for name in names)

    def feature_token(self, processor: Any) -> str:
        if isinstance(self.fills, int):
            return processor.tokenizer.convert_ids_to_tokens(self.fills)
        return attrgetter(self.fills or self.token)(processor)


def plain_positions(backbone: Any, input_ids: torch.Tensor, media: Sequence[MediaPlan]) -> torch.Tensor:
    return torch.arange(len(input_ids))


@dataclass(frozen=True)
class OwnForward:
    """Where the parts are of a model that trains through its own `forward`. Its family has no `modalities`."""

    layers: str
    embedding: str
    takes_media: bool


@dataclass(frozen=True)
class Family:
    """Where the parts of a multimodal model are. Paths are module names in the stock class."""

    model_types: tuple[str, ...]
    decoder: str
    # Component -> its modules or parameters. The longest matching path wins; what none matches is "language".
    components: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    modalities: Mapping[str, Modality] = field(default_factory=dict)
    # (image processor, N) -> the settings that keep an image within N pixels.
    limit_pixels: Callable[[Any, int], dict[str, Any]] | None = None
    # (config) -> nothing; cuts the tower down in place for `megamm check`, after the decoder has been.
    shrink: Callable[[Any], None] = shrink_tower
    # (backbone, input ids [n], the sample's media) -> [n], or [axes, n] for M-RoPE.
    positions: Callable[[Any, torch.Tensor, Sequence[MediaPlan]], torch.Tensor] = plain_positions
    # (processor, --processor-kwargs) -> the settings that are left, once it has applied those that only it knows.
    set_up_processor: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda processor, settings: settings
    boxes: BoxFormat = field(default_factory=BoxFormat)  # how it writes those that a row declares
    backbone: str = "model"
    head: str = "lm_head"
    batches_media: bool = True  # False: in the stock forward pass, a row's media changes the rows after it
    closing: str = ""  # the token that a reply stops at, if the template writes it only to open the next turn
    bidirectional_media: bool = False  # each unbroken run of feature tokens attends both ways
    inferred: bool = False  # from Hugging Face's conventions, because nobody has described the model
    empty_system: bool = False  # it is trained and served with a system message, even an empty one
    bare_template: bool = False  # its processor adds no special token to what the chat template writes
    fixed: tuple[str, ...] = ()  # the parameters that the stock class never trains
    own_forward: OwnForward | None = None

    @property
    def takes_media(self) -> bool:
        return self.own_forward.takes_media if self.own_forward else bool(self.modalities)

    @property
    def only_hears(self) -> bool:
        return self.modalities.keys() == {"audio"}

    def component_of(self, name: str) -> str:
        matches = [
            (len(path), component)
            for component, paths in self.components.items()
            for path in paths
            if f"{name}.".startswith(f"{path}.")
        ]
        return max(matches, default=(0, "language"))[1]
