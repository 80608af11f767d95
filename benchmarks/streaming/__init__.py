"""--streaming on a billion rows: the time to the first step, memory, and the bytes that eight nodes read."""
