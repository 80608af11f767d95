"""`megamm check`: proves a layout on a shrunken model."""
