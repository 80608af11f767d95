"""The same as `megamm import`."""

import sys

from megamm.commands.main import main

main(["import", *sys.argv[1:]])
