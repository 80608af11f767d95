"""A layer's element-wise work where nothing is compiled: the stock arithmetic, in fewer passes and temporaries."""
