# Sixteen noisy samples of a sine: one hidden unit underfits, and ten overfit without weight decay.
#   nntrain data sine -o data/sine.csv && nntrain sweep configs/classic/sine.yaml
data:
  train: ../../data/sine.csv
  target: t
  validation: ../../data/sine-test.csv # 200 held-out samples
model:
  layers: [{type: dense, units: 1, activation: tanh, init: {type: normal, std: 3}}] # dispersed initial weights
optimizer: lbfgs
early_stopping: null # early stopping would prevent the overfitting
training: {epochs: 1000, dtype: float64}
sweep:
  space:
    regularizer.weight_decay: [0, 2e-3]
    model.layers.0.units: [1, 3, 10]
