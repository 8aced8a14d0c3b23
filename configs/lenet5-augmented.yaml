# LeNet-5 on MNIST with data augmentation. Download the data with: nntrain data mnist -o data/mnist
data:
  train: ../data/mnist
  validation: 0.1
model:
  layers:
    - {type: conv, filters: 6, size: 5, padding: same}
    - {type: max_pool, size: 2}
    - {type: conv, filters: 16, size: 5}
    - {type: max_pool, size: 2}
    - {type: dense, units: 120}
    - {type: dense, units: 84}
augmentation:
  shift: 1.5       # pixels
  rotation: 10     # degrees
  scale: 0.12
  elastic: 0.8     # pixels of elastic distortion
optimizer: {type: adamw, learning_rate: 4e-3, schedule: {type: cosine, warmup: 1}}
regularizer: {weight_decay: 0.03}
early_stopping: null
training: {epochs: 60, batch_size: 128}    # augmentation reduces overfitting, which allows more epochs
