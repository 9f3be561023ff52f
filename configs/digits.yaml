# A small convolutional net on the bundled 8x8 digits. It needs no download.
data: {dataset: digits, batch_size: 32}
net:
  - {type: Convolution, num_output: 32, kernel_size: 3, pad: 1}
  - {type: ReLU}
  - {type: Pooling, pool: max, kernel_size: 2}
  - {type: Linear, num_output: 128}
  - {type: ReLU}
  - {type: Linear, name: scores, num_output: 10}
  - {type: SoftmaxCrossEntropy}
solver: {type: Adam, base_lr: 5e-3, lr_policy: cosine}
train: {epochs: 15}
