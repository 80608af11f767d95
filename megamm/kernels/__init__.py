"""Interchangeable ways to do the same arithmetic, and which of them this process uses."""
