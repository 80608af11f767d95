"""A run that looks after itself: it skips steps, rolls back, names slow and stuck ranks, and compares replicas."""
