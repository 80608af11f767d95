"""The flags that say where and when the towers run."""

import argparse


def add_tower_flags(parser: argparse.ArgumentParser) -> None:
    pass


def check_tower_flags(args: argparse.Namespace) -> None:
    pass
