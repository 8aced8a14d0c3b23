# The baseline: a dense network on a small subset of MNIST. The other digits-*.yaml each add a form of invariance.
#   nntrain data mnist -o data/mnist && nntrain fit configs/classic/digits-plain.yaml
data:
  train: ../../data/mnist
  validation: 0
  test: 0.995 # of 60,000 images, which leaves 300 for training
model:
  layers:
    - {type: dense, units: 100, activation: swish}
optimizer: {type: adam, learning_rate: 3e-3, schedule: cosine}
training: {epochs: 150, batch_size: 32}
