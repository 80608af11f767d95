"""Where a run's model and its first weights come from."""

from dataclasses import dataclass

from megamm.checkpoint.downloads import url_of
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.weights.base_model import Origin, address_of
from megamm.hf.hub import fetch_description
from megamm.hf.quantized.config import dequantized_from
from megamm.hf.source import HFSource
from megamm.storage import AnyPath, as_path


@dataclass(frozen=True)
class Start:
    source: HFSource  # config and processor
    weights: Origin
    resumed: Checkpoint | None = None  # the run that this one continues
    adapter: Checkpoint | None = None  # what was loaded, if it holds only what trains on top of `weights`
    # The checkpoint that depends on exactly these `weights`, and the field of its manifest that describes them.
    needed_by: tuple[Checkpoint, str] | None = None

    @property
    def folders(self) -> list[AnyPath]:
        """The folders that are read, which an export must not overwrite."""
        if not isinstance(self.weights, str):
            return [self.source.folder]
        return [self.source.folder, as_path(url_of(self.weights) or self.weights)]

    @property
    def hf_address(self) -> str | None:
        """Where `from_pretrained` finds these weights, if anywhere."""
        return address_of(self.weights) if isinstance(self.weights, str) else None

    @property
    def dequantization(self) -> str:
        """The words that a message adds to the name of the weights, if they are read from quantized files."""
        if not isinstance(self.weights, str):
            return ""
        is_source = self.weights == self.source.address
        return dequantized_from(self.source.folder if is_source else fetch_description(self.weights))

    def __str__(self) -> str:
        if self.resumed is not None:
            return f"resuming after step {self.resumed.iteration} from {self.resumed.folder}"
        if self.weights is None:
            return "random weights"
        if isinstance(self.weights, str):
            return f"the weights of {url_of(self.weights) or self.weights}"
        return f"the weights of {self.weights.folder}"
