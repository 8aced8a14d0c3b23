# Classify penguins by species. Run it with: nntrain fit configs/penguins.yaml
data:
  train: ../data/penguins.csv # relative to this file
  target: species
  ignore: [year] # the year of measurement is not a property of the penguin
  validation: 0.2 # fraction of rows for early stopping
  test: 0.2 # fraction of rows evaluated once, after training

model:
  layers: # hidden layers only; omit `layers` to use the default architecture
    - {type: dense, units: 32, activation: relu}

regularizer:
  weight_decay: 1e-3 # the classes are separable, so unregularized weights would grow without bound
