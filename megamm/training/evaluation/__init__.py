"""Whether the model got better: replies to the held-out rows and their scores, the best step, and `--skip-train`."""
