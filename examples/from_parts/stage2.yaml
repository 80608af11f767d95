# Everything trains, the tower at a lower rate.
seq-length: 512
train-iters: 15
lr: 1e-4
component-lr: {vision: 1e-5, projector: 3e-4}
eval-iters: 2
