# Identically initialized units get equal gradients, and stay identical. With zeros, only the output bias is updated.
#   nntrain data moons -o data/moons.csv && nntrain sweep configs/classic/equal-weights.yaml
data:
  train: ../../data/moons.csv
  target: class
  validation: 0.25
optimizer: {type: momentum, learning_rate: 1}
early_stopping: null
training: {epochs: 100, batch_size: 20}
sweep:
  space:
    model:
      - layers: [{type: dense, units: 8, activation: tanh}]
      - layers: [{type: dense, units: 8, activation: tanh, init: {type: constant, value: 0.5}}]
        output: {type: sigmoid, init: {type: constant, value: 0.5}}
      - layers: [{type: dense, units: 8, activation: tanh, init: zeros}]
        output: {type: sigmoid, init: zeros}
