# These two classes are not linearly separable, so the perceptron and logistic regression underfit.
#   nntrain data moons -o data/moons.csv && nntrain sweep configs/classic/two-classes.yaml
data:
  train: ../../data/moons.csv
  target: class
  validation: 0.25
early_stopping: null
training: {epochs: 500}
sweep:
  metric: accuracy # a perceptron predicts no probabilities, so it has no log loss
  space:
    model:
      - {output: perceptron} # Rosenblatt's rule: each misclassified example is added to the weights
      - {layers: [], output: sigmoid} # logistic regression
      - {layers: [{type: dense, units: 16, activation: tanh}]}
