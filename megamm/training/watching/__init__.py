"""What a run shows of itself: figures, trackers, profiles, and what to do when it fails."""
