# Predicts a house's price from its size. Linear regression predicts negative prices, and one ReLU unit does not.
#   nntrain data houses -o data/houses.csv && nntrain sweep configs/classic/house-size.yaml
data:
  train: ../../data/houses.csv
  target: price
  inputs: [size]
  validation: 0.3
model:
  layers: []
  output: {type: linear}
optimizer: lbfgs
early_stopping: null
training: {epochs: 50}
sweep:
  space:
    model.output.activation: [identity, relu]
