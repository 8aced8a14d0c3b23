# Compares backpropagation with the central differences (L(w + epsilon) - L(w - epsilon)) / (2 epsilon).
#   nntrain data moons -o data/moons.csv && nntrain gradcheck configs/classic/gradient-check.yaml
data:
  train: ../../data/moons.csv
  target: class
  validation: 0
model:
  layers: [{type: dense, units: 16, activation: tanh}, {type: dense, units: 16, activation: tanh}]
training: {dtype: float64} # in float32, rounding error would dominate the differences
