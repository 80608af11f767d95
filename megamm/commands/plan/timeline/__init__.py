"""One simulated step as an HTML page: ranks against time."""
