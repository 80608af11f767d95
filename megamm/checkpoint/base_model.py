"""The weights that a run starts from, and finding them again for a checkpoint that holds only an adapter."""

from pathlib import Path

from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.safetensors_folder import SafetensorsFolder
from megamm.checkpoint.source import fetch_weights
from megamm.checkpoint.store import TensorStore
from megamm.errors import UserError

Origin = Checkpoint | str | None  # a checkpoint, a Hugging Face name or folder, or random weights


def open_store(origin: Origin) -> tuple[TensorStore | None, str | None]:
    """With the fingerprint of the Hugging Face weights that it is, or that its training began with."""
    if isinstance(origin, str):
        folder = SafetensorsFolder(fetch_weights(origin))
        return folder, folder.fingerprint()
    return origin, origin.manifest["origin"]["fingerprint"] if origin else None


def address_of(origin: Origin) -> str | None:
    """Valid from any working folder."""
    path = origin.folder if isinstance(origin, Checkpoint) else origin and Path(origin).expanduser()
    return str(path.resolve()) if isinstance(path, Path) and path.is_dir() else origin  # type: ignore[return-value]


def base_of(adapter: Checkpoint, moved: str | None) -> Origin:
    """`moved` is where the user says that it is now."""
    address = adapter.manifest["base"]["weights"]
    if address is None:
        return None
    address = moved or address
    if Path(address).is_absolute() and not Path(address).is_dir():
        raise UserError(
            f"{adapter.folder} holds only an adapter, and its base {address} is not there. Say where it is now: with "
            "--hf-model, or in training with --pretrained-checkpoint if it is a Megatron checkpoint."
        )
    return find_checkpoint(Path(address)) or address


def check_base(adapter: Checkpoint, store: TensorStore | None, fingerprint: str | None) -> None:
    step = store.iteration if isinstance(store, Checkpoint) else 0
    if store and (fingerprint, step) != (adapter.manifest["origin"]["fingerprint"], adapter.manifest["base"]["step"]):
        raise UserError(
            f"{store.folder} does not hold the weights that the adapter in {adapter.folder} was trained on. "
            f"Those were {adapter.manifest['base']['weights']}."
        )
