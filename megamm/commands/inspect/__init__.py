"""`megamm inspect`: what the model will see and be trained on, as one HTML page."""
