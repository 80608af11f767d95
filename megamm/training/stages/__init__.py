"""A run in stages, `--train-stages`. These are stretches of steps, and have nothing to do with a pipeline's stages."""
