# Fashion-MNIST with under 100,000 parameters. Download the data with: nntrain data fashion-mnist -o data/fashion-mnist
data:
  train: ../data/fashion-mnist
  validation: 0.1
model:
  layers:
    - {type: conv, filters: 24, size: 3, padding: same, batch_norm: true}    # 28 x 28
    - {type: max_pool}
    - {type: conv, filters: 48, size: 3, padding: same, batch_norm: true}    # 14 x 14
    - {type: max_pool}
    - {type: conv, filters: 96, size: 3, padding: same, batch_norm: true}    # 7 x 7
    - {type: dropout, rate: 0.3}
augmentation: {shift: 1, flip: horizontal}    # the classes are invariant to horizontal flips
optimizer: {type: adamw, learning_rate: 4e-3, schedule: {type: cosine, warmup: 1}}
regularizer: {weight_decay: 0.1}
early_stopping: null
training: {epochs: 20, batch_size: 64}
