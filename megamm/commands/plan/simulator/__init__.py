"""Plays a training step on every pipeline rank, and so estimates its time."""
