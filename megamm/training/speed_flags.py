"""The flags that choose kernels, precision and what is kept where."""

import argparse

MEGATRON_FLAGS = ""
MEGATRON_DEFAULTS: dict[str, object] = {}


def add_speed_flags(parser: argparse.ArgumentParser) -> None:
    pass


def check_speed_flags(args: argparse.Namespace) -> None:
    pass
