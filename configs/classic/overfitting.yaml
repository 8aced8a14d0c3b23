# An overparameterized network, with and without dropout and batch norm, on 200 rows. 18 of the 20 features are noise.
#   nntrain data distractors -o data/distractors.csv && nntrain sweep configs/classic/overfitting.yaml
# Add early_stopping.patience=10 to restore the weights of the best epoch.
data:
  train: ../../data/distractors.csv
  target: class
  validation: ../../data/distractors-test.csv
optimizer: {type: sgd, learning_rate: 0.05}
early_stopping: null
training: {epochs: 150, batch_size: 25}
sweep:
  space:
    model.layers: # & defines a YAML anchor, and * is an alias of it
      - [&unregularized {type: dense, units: 64}, *unregularized]
      - [&dropping {type: dense, units: 64, dropout: 0.5}, *dropping]
      - [&normalized {type: dense, units: 64, batch_norm: true}, *normalized]
