# One hidden layer of 800 units on MNIST. Download the data with: nntrain data mnist -o data/mnist
data:
  train: ../data/mnist
  validation: 0.1
model:
  layers:
    - {type: dropout, rate: 0.2}                 # input dropout
    - {type: dense, units: 800, dropout: 0.2}
optimizer: {type: adamw, learning_rate: 2e-3, schedule: {type: cosine, warmup: 1}}
regularizer: {weight_decay: 0.1}
early_stopping: null
training: {epochs: 25, batch_size: 256}
