# The UCI regression benchmark's network, one hidden layer of 50 units, for any numeric table of up to 50,000 rows:
#   nntrain fit configs/uci.yaml data.train=concrete.txt data.target=column_9
# benchmarks/uci.py evaluates this config on the standard splits.
data:
  task: regression # also for an integer target, such as wine quality

model:
  layers:
    - {type: dense, units: 50, activation: relu, dropout: 0.02}
  output:
    type: student_t
    degrees_of_freedom: 8 # training residuals have lighter tails than test residuals, so it is not learned
    dispersion: varying
    min_scale: 0.3 # smaller residuals are fitted by least squares, which keeps the RMSE low; calibration rescales it
  ensemble: 10 # each member holds out 10% of the rows
  calibrate: likelihood # calibrate the prediction intervals on the out-of-fold predictions

optimizer: {type: adamw, learning_rate: 0.01, beta2: 0.99, schedule: cosine}
regularizer: {weight_decay: 0.04}
early_stopping: null # 10% of a small table is too few rows to select the best epoch
training: {epochs: 1000, batch_size: 64}
