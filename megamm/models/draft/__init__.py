"""A DFlash draft: it proposes a block of tokens in one pass, from a frozen target's hidden states."""
