"""The same as `megamm label`."""

import sys

from megamm.commands.main import main

main(["label", *sys.argv[1:]])
