"""The same as `megamm assemble`."""

import sys

from megamm.commands.main import main

main(["assemble", *sys.argv[1:]])
