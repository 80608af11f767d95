"""`megamm predict`: a model's replies to a set of rows, their scores, and a page that shows them."""
