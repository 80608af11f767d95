"""Runs the launchers under a real Slurm on this machine."""
