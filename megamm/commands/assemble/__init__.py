"""`megamm assemble`: a new multimodal model from a pretrained tower and a pretrained language model."""
