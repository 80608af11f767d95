# The training of images.py: the projector alone, on 4 to 6 tokens an image.
freeze: [vision, language]
max-pixels: 16384
seq-length: 400
train-iters: 40
lr: 1e-3
lr-warmup-iters: 3
eval-interval: 10
