# Different initial weights converge to different local minima. model.restarts keeps the best of several runs.
#   nntrain data sine -o data/sine.csv && nntrain sweep configs/classic/restarts.yaml
data:
  train: ../../data/sine.csv
  target: t
  validation: ../../data/sine-test.csv
model:
  layers: [{type: dense, units: 1, activation: tanh, init: {type: normal, std: 3}}] # widely dispersed initializations
optimizer: lbfgs
regularizer: {weight_decay: 1e-5, bias_decay: 1e-5} # a small penalty keeps the weights of every minimum finite
early_stopping: null
training: {epochs: 2000, dtype: float64}
sweep:
  space:
    model.layers.0.units: [1, 2, 3, 4, 6, 8, 10]
    seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
