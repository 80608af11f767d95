"""A run under the real launcher, through seeded faults, against the same run undisturbed."""
