"""The same as `megamm check`."""

import sys

from megamm.commands.main import main

main(["check", *sys.argv[1:]])
