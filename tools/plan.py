"""The same as `megamm plan`."""

import sys

from megamm.commands.main import main

main(["plan", *sys.argv[1:]])
