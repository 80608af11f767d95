"""`megamm label`: a teacher's top-k log-probabilities, or its replies."""
