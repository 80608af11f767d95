"""Start-up trials. Builds and drivers differ, so a kernel runs on a few numbers before a run relies on it."""
