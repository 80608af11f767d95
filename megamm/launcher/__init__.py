"""What examples/launch.sh runs on each node: torchrun, with rules for stopping, restarting and requeueing."""
