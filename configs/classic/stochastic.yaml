# The network of optimizers.yaml with stochastic gradient descent: one update per row.
#   nntrain data moons -o data/moons.csv && nntrain fit configs/classic/stochastic.yaml
data:
  train: ../../data/moons.csv
  target: class
  validation: 0.2
model:
  layers: [{type: dense, units: 8, activation: tanh}]
optimizer: {type: sgd, learning_rate: 0.05}
early_stopping: null
training: {epochs: 100, batch_size: 1, dtype: float64}
