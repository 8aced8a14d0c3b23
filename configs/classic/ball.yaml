# Detects a ball, which is centered in the training images and in a corner of the validation images.
#   nntrain data ball -o data/ball.npz && nntrain sweep configs/classic/ball.yaml
data:
  train: ../../data/ball.npz
  validation: ../../data/ball-test.npz
optimizer: {type: adam, learning_rate: 0.01}
early_stopping: null # so that the validation images do not affect training
training: {epochs: 40}
sweep:
  metric: accuracy
  space:
    model.layers:
      - [{type: dense, units: 3, activation: tanh}, {type: dense, units: 2, activation: tanh}] # per-pixel weights
      - [{type: conv, filters: 8, size: 3}, {type: global_max_pool}] # weights shared across positions
