# A small network, trained to convergence. Near the minimum, the Hessian defines a quadratic approximation of the loss.
#   nntrain data moons -o data/moons.csv && nntrain fit configs/classic/quadratic.yaml
# `nntrain inspect configs/classic/quadratic.yaml --hessian hessian.npy` then writes the Hessian.
data:
  train: ../../data/moons.csv
  target: class
  validation: 0
model:
  layers: [{type: dense, units: 4, activation: tanh}]
optimizer: lbfgs
regularizer: {weight_decay: 1e-3, bias_decay: 1e-3} # otherwise the weights are unbounded, and no minimum exists
training: {epochs: 1000, dtype: float64}
