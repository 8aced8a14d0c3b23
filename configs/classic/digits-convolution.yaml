# Invariance by architecture: filters are shared across positions, and pooling discards a response's exact position.
#   nntrain data mnist -o data/mnist && nntrain fit configs/classic/digits-convolution.yaml
data:
  train: ../../data/mnist
  validation: 0
  test: 0.995 # of 60,000 images, which leaves 300 for training
model:
  layers:
    - {type: conv, filters: 8, size: 5, padding: same}
    - {type: max_pool, size: 2}
    - {type: conv, filters: 16, size: 5, padding: same}
    - {type: max_pool, size: 4, stride: 2}
    - {type: dense, units: 100, activation: swish}
optimizer: {type: adam, learning_rate: 3e-3, schedule: cosine}
training: {epochs: 150, batch_size: 32}
