# LeNet-5 on MNIST: 61,706 parameters. Download the data with: nntrain data mnist -o data/mnist
data:
  train: ../data/mnist    # the directory's test split is evaluated after training
  validation: 0.1
model:
  layers:
    - {type: conv, filters: 6, size: 5, padding: same}    # 6 x 28 x 28, ReLU
    - {type: max_pool, size: 2}
    - {type: conv, filters: 16, size: 5}                  # 16 x 10 x 10
    - {type: max_pool, size: 2}
    - {type: dense, units: 120, dropout: 0.2}
    - {type: dense, units: 84}
optimizer: {type: adamw, learning_rate: 4e-3, schedule: {type: cosine, warmup: 1}}
regularizer: {weight_decay: 0.1}
early_stopping: null      # the learning rate decays to 0, so keep the weights of the last epoch
training: {epochs: 25, batch_size: 128}
