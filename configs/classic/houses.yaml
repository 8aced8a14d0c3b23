# Predicts a house's price from its size, bedrooms and district with a hidden layer. The ReLU output is non-negative.
#   nntrain data houses -o data/houses.csv && nntrain fit configs/classic/houses.yaml
data:
  train: ../../data/houses.csv
  target: price
  validation: 0.3
model:
  layers: [{type: dense, units: 4}]
  output: {type: linear, activation: relu}
optimizer: lbfgs
regularizer: {weight_decay: 1e-4}
early_stopping: null
training: {epochs: 100}
