"""The same as `megamm export`."""

import sys

from megamm.commands.main import main

main(["export", *sys.argv[1:]])
