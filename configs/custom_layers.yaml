# Two layers from a plug-in file.
plugins: [custom_layers.py]
data: {dataset: digits, batch_size: 32}
net:
  - {type: Linear, num_output: 128}
  - {type: Center}
  - {type: Snake, start: 2.0}
  - {type: Linear, num_output: 10}
  - {type: SoftmaxCrossEntropy}
solver: solvers/adamw.yaml
train: {epochs: 20}
