"""Losses, and the weights that normalise them."""
