"""`megamm plan`: which layouts fit a cluster, worked out from a config."""
