"""What `make gpu` runs: tests, races and a profile on one GPU, in stages that each have a time limit."""
