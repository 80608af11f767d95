"""Stands in for `python -m megamm.launcher`. It does the ranks' imports once, and has torchrun fork them."""

import atexit
import gc
import importlib
import sys

_IMPORTS = (
    "pretrain_vlm",
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.auto.processing_auto",
    "torch.utils.tensorboard",
)


def main() -> None:
    _, module, *arguments = sys.argv[1:]
    sys.argv[1:] = ["--run-path", "--start-method", "fork", *arguments]
    launcher = importlib.import_module(f"{module}.__main__")
    parse = launcher._parse_arguments

    def parse_and_import() -> object:
        """The launcher must take its signals before any library starts a thread."""
        for name in _IMPORTS:
            importlib.import_module(name)
        gc.freeze()
        atexit.register(gc.unfreeze)
        return parse()

    vars(launcher)["_parse_arguments"] = parse_and_import
    launcher.main()


if __name__ == "__main__":
    main()
