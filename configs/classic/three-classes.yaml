# A softmax classifier of three classes with two features. Add model.layers=[] for linear decision boundaries.
#   nntrain data three-classes -o data/three-classes.csv && nntrain fit configs/classic/three-classes.yaml
# `nntrain report configs/classic/three-classes.yaml` then plots the decision regions.
data:
  train: ../../data/three-classes.csv
  target: class
  validation: 0 # all 100 rows are training rows
model:
  layers: [{type: dense, units: 6, activation: tanh}]
  output: softmax
optimizer: lbfgs
regularizer: {weight_decay: 1e-3} # smooths the decision boundaries
training: {epochs: 200}
