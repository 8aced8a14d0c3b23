# Invariance by tangent propagation: a penalty on the outputs' derivatives along translation, rotation and scaling.
#   nntrain data mnist -o data/mnist && nntrain fit configs/classic/digits-tangents.yaml
data:
  train: ../../data/mnist
  validation: 0
  test: 0.995 # of 60,000 images, which leaves 300 for training
model:
  layers:
    - {type: dense, units: 100, activation: swish} # the penalty is less effective with ReLU's discontinuous derivative
regularizer:
  tangent_propagation: {strength: 0.3, shift: 0.5, rotation: 5, scale: 0.05}
optimizer: {type: adam, learning_rate: 3e-3, schedule: cosine}
training: {epochs: 150, batch_size: 32}
