"""Activation offload: what layers save for their backward pass waits for it on the host."""
