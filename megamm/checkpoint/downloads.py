"""Local copies of what only loads from a disk: a checkpoint's config and processor, and a Hugging Face folder."""

from collections.abc import Collection
from pathlib import Path

from megamm.data.cache import cache_file, cache_folder, name_for, one_at_a_time
from megamm.data.sources.remote_shards import version_of
from megamm.storage import AnyPath, RemotePath, concurrently

_urls: dict[str, str] = {}  # of the models that this process has downloaded, by their folders


def downloaded(folder: RemotePath, names: Collection[str]) -> Path:
    """Returns a folder in the user's cache with these files. A node's ranks share it."""
    files = dict(zip(names, concurrently(RemotePath.pinned, [folder / name for name in names]), strict=True))
    versions = {name: [file.status().size, version_of(file)] for name, file in files.items()}
    local = cache_folder() / "models" / name_for(folder.host, folder.key, versions)
    with one_at_a_time(local.with_suffix(".lock")):
        for name, file in files.items():
            if not (local / name).exists():
                with cache_file(local / name) as copy:
                    file.copy_to(copy)
    return local


def local_model(folder: AnyPath) -> Path:
    """Returns a Hugging Face folder on this machine, downloading it if it is behind a URL."""
    if isinstance(folder, Path):
        return folder
    names = ["/".join(file.parts[len(folder.parts) :]) for file in folder.files_below()]
    local = downloaded(folder, [name for name in names if _belongs_to_model(name)])
    _urls[str(local)] = str(folder)
    return local


def url_of(folder: str) -> str | None:
    """Returns where `local_model` took a folder from. Another node has no copy, so this is what is stored."""
    return _urls.get(folder)


def _belongs_to_model(name: str) -> bool:
    is_elsewhere = name.startswith(("iter_", "checkpoint-", "/")) or any(x.startswith(".") for x in name.split("/"))
    return not is_elsewhere and not name.endswith((".bin", ".pth", ".gguf", ".onnx"))
