"""What a training step asks of a GPU, counted on the emulated one: kernel launches, waits, and gloo collectives."""
