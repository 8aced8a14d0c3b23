# A mixture density network predicts three Gaussians for each x, so it can model every branch of the inverse problem.
#   nntrain data inverse -o data/inverse.csv && nntrain fit configs/classic/mixture.yaml
# `nntrain report configs/classic/mixture.yaml` then plots the density.
data:
  train: ../../data/inverse.csv
  target: t
  validation: 0.2
model:
  layers: [{type: dense, units: 5, activation: tanh}]
  output: {type: mixture, components: 3}
optimizer: lbfgs
early_stopping: null
training: {epochs: 300}
