# Two fixed filters detect vertical and horizontal edges. The datasets shapes-black-white and shapes-colour also work.
#   nntrain data shapes-grey -o data/shapes-grey.npz && nntrain fit configs/classic/edges.yaml
# `nntrain report configs/classic/edges.yaml` then plots the feature map of each filter.
data:
  train: ../../data/shapes-grey.npz
model:
  layers:
    - type: conv
      filters: 2
      size: 3
      activation: identity
      frozen: true # excluded from training
      weights: # on an RGB image, each filter sums its responses over the three channels
        - [[1, 0, -1], [1, 0, -1], [1, 0, -1]] # left minus right
        - [[1, 1, 1], [0, 0, 0], [-1, -1, -1]] # top minus bottom
    - {type: conv, filters: 8, size: 5, stride: 2} # the remaining layers classify the shape from its edges
    - {type: global_max_pool}
optimizer: {type: adam, learning_rate: 0.01}
training: {epochs: 40}
