"""What `megamm check` compares a run with: stock Hugging Face models, full logits and one unpadded sample at a time.

Nothing here, or in an objective's own plain.py, shares arithmetic with training.
"""

SAMPLES_A_MICRO_BATCH = 2  # in the miniature's run, where the loss depends on that
