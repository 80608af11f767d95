"""Generates replies in the training layout, from the stages that are in memory. It is internal.

`prompts.py` makes a `Prompt` of a sample, `engine.py` turns prompts into replies, and `greedy.py` or
`sampling.py` chooses their tokens.
"""
