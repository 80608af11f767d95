import gc

# At Python's own threshold, collections take a quarter of the time of pytest's process. Ranks go back to it.
PYTHONS_GC_THRESHOLD = gc.get_threshold()
gc.set_threshold(50_000)
