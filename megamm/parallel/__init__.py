"""Spreads a stock module tree, and the tokens that go through it, over Megatron's process groups."""
