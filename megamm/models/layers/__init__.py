"""A stock decoder layer in fewer, larger kernels. Its parameters and its arithmetic stay the stock ones."""
