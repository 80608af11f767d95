"""`--optimizer muon`: which matrices it takes, which rank orthogonalises each, and the update."""
