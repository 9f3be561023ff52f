# A GRU that forecasts a week of a table's column `sales`. Name your table: --set data.train=sales.csv
data: {train: sales.csv, task: forecast, target: sales, length: 28, horizon: 7}
net:
  - {type: GRU, num_output: 64, output: last}
  - {type: Linear, num_output: 7}
  - {type: MeanAbsoluteError}
solver: {type: AdamW, base_lr: 5e-3, lr_policy: cosine}
train: {max_iter: 1500}
