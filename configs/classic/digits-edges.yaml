# Invariance by fixed features: the mean edge strength for each orientation in each region of the image.
#   nntrain data mnist -o data/mnist && nntrain fit configs/classic/digits-edges.yaml
data:
  train: ../../data/mnist
  validation: 0
  test: 0.995 # of 60,000 images, which leaves 300 for training
model:
  layers:
    - type: conv
      filters: 4
      size: 3
      padding: same
      frozen: true
      weights:
        - [[1, 0, -1], [1, 0, -1], [1, 0, -1]]
        - [[-1, 0, 1], [-1, 0, 1], [-1, 0, 1]]
        - [[1, 1, 1], [0, 0, 0], [-1, -1, -1]]
        - [[-1, -1, -1], [0, 0, 0], [1, 1, 1]]
    - {type: average_pool, size: 7, stride: 3} # insensitive to a small translation of an edge
    - {type: dense, units: 100, activation: swish}
optimizer: {type: adam, learning_rate: 3e-3, schedule: cosine}
training: {epochs: 150, batch_size: 32}
