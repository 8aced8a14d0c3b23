# Least squares estimates the conditional mean of t given x. For a multimodal target, that mean lies between the modes.
#   nntrain data inverse -o data/inverse.csv && nntrain fit configs/classic/least-squares.yaml
# The same network fits the dataset `forward`, whose target is unimodal.
data:
  train: ../../data/inverse.csv
  target: t
  validation: 0.2
model:
  layers: [{type: dense, units: 6, activation: tanh}]
optimizer: lbfgs
early_stopping: null
training: {epochs: 200}
