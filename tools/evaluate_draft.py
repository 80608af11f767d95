"""The same as `megamm evaluate-draft`."""

import sys

from megamm.commands.main import main

main(["evaluate-draft", *sys.argv[1:]])
