# One hidden layer with each activation function. All except the identity can fit a nonlinear target.
#   nntrain data forward -o data/forward.csv && nntrain sweep configs/classic/activations.yaml
# `nntrain inspect runs/activations-sweep` then counts the best network's dead and saturated units.
data:
  train: ../../data/forward.csv
  target: t
  validation: 0.2
model:
  layers: [{type: dense, units: 16}]
optimizer: lbfgs
early_stopping: null
training: {epochs: 300, dtype: float64}
sweep:
  space:
    model.layers.0.activation: [identity, sigmoid, tanh, relu, leaky_relu, prelu, elu, swish]
