# The projector alone learns to speak to the language model.
freeze: [vision, language]
# 16 tokens an image in place of 256. The export keeps this, so the second stage inherits it.
processor-kwargs: {size: {shortest_edge: 56}, crop_size: {height: 56, width: 56}}
seq-length: 512
train-iters: 15
lr: 1e-3
eval-iters: 2
