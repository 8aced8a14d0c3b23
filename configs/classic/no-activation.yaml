# A composition of linear maps is linear: without activations, hidden layers converge to the linear model's loss.
#   nntrain data rings -o data/rings.csv && nntrain sweep configs/classic/no-activation.yaml
data:
  train: ../../data/rings.csv
  target: class
  validation: 0.25
optimizer: lbfgs # converges to the minimum
early_stopping: null
training: {epochs: 30, dtype: float64}
sweep:
  space:
    model.layers:
      - []
      - [&linear {type: dense, units: 16, activation: identity}, *linear, *linear] # & is a YAML anchor, and * its alias
      - [&bent {type: dense, units: 16, activation: tanh}, *bent, *bent]
