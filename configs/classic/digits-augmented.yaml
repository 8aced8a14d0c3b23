# Invariance by data augmentation: each image is randomly translated, rotated and scaled in every epoch.
#   nntrain data mnist -o data/mnist && nntrain fit configs/classic/digits-augmented.yaml
data:
  train: ../../data/mnist
  validation: 0
  test: 0.995 # of 60,000 images, which leaves 300 for training
model:
  layers:
    - {type: dense, units: 100, activation: swish}
augmentation: {shift: 2, rotation: 12, scale: 0.1}
optimizer: {type: adam, learning_rate: 3e-3, schedule: cosine}
training: {epochs: 150, batch_size: 32}
