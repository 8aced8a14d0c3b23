# The scales of two features differ by a factor of 100, so the Hessian is ill-conditioned unless both are standardized.
#   nntrain data scales -o data/scales.csv && nntrain sweep configs/classic/scales.yaml
data:
  train: ../../data/scales.csv
  target: t
  validation: 0.25
model:
  layers: []
optimizer: {type: sgd}
early_stopping: null
training: {epochs: 100, batch_size: full}
sweep:
  space:
    data.scaling: [standard, none]
    optimizer.learning_rate: [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10] # too large a learning rate diverges
