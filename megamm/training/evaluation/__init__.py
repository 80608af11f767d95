"""`--eval-generate`: replies to the held-out rows, their scores, and the file that lists them."""
