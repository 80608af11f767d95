"""The packs that a plan is made for: a sample of the run's data, or made-up ones."""
