"""The `megamm` subcommands."""
