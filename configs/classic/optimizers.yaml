# Compares full-batch optimizers. Each trial is evaluated after 1,000 steps.
#   nntrain data moons -o data/moons.csv && nntrain sweep configs/classic/optimizers.yaml
data:
  train: ../../data/moons.csv
  target: class
  validation: 0.2
model:
  layers: [{type: dense, units: 8, activation: tanh}]
early_stopping: null
training: {epochs: 1000, batch_size: full, dtype: float64}
sweep:
  space:
    optimizer:
      - {type: sgd, learning_rate: 2} # batch gradient descent
      - {type: momentum, learning_rate: 10} # averaging damps oscillation, which allows a larger learning rate
      - cg # conjugate gradients
      - lbfgs # quasi-Newton
