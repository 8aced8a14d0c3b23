# Each of twelve layers scales the gradient. Unless the scale factor is near 1, the gradient vanishes or explodes.
#   nntrain data spirals -o data/spirals.csv && nntrain sweep configs/classic/deep.yaml
data:
  train: ../../data/spirals.csv
  target: class
  validation: 0.2
optimizer: {type: momentum, learning_rate: 0.1, schedule: cosine} # Adam would mask the effect by rescaling the gradient
early_stopping: null
training: {epochs: 30, batch_size: 32, dtype: float64}
sweep:
  space:
    model.layers: # & defines a YAML anchor, and * is an alias of it
      - [&a {type: dense, units: 32, activation: relu, init: he}, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a, *a]
      - [&b {type: dense, units: 32, activation: sigmoid, init: glorot}, *b, *b, *b, *b, *b, *b, *b, *b, *b, *b, *b]
      - [&c {type: dense, units: 32, init: {type: normal, std: 0.01}}, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c]
      - [&d {type: dense, units: 32, init: {type: normal, std: 1}}, *d, *d, *d, *d, *d, *d, *d, *d, *d, *d, *d]
