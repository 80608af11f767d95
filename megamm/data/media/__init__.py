"""Reads each kind of media: its header, which fixes its tokens, and later its content."""
