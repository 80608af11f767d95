"""`megamm evaluate-draft`."""
