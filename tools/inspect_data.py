"""The same as `megamm inspect`."""

import sys

from megamm.commands.main import main

main(["inspect", *sys.argv[1:]])
