# One hidden layer of 800 units on MNIST. A dense network has no spatial invariance, so augmentation halves its error.
# Download the data with: nntrain data mnist -o data/mnist
data:
  train: ../data/mnist
  validation: 0.1
model:
  layers:
    - {type: dense, units: 800}
augmentation: {shift: 1, rotation: 10, scale: 0.12, elastic: 0.8}
optimizer: {type: adamw, learning_rate: 2e-3, schedule: {type: cosine, warmup: 1}}
regularizer: {weight_decay: 0.03}
early_stopping: null
training: {epochs: 50, batch_size: 256}
