# Four convolutions with batch norm, for Fashion-MNIST.
data: {dataset: fashion-mnist, batch_size: 64, mean: 73, std: 0.353, augment: {pad: 1, flip: true}}
net:
  - type: Sequential
    name: fine
    repeat: 2
    layers:
      - {type: Convolution, name: conv, num_output: 32, kernel_size: 3, pad: 1, bias: false}
      - {type: BatchNorm, name: norm}
      - {type: ReLU}
  - {type: Pooling, pool: max, kernel_size: 2}
  - type: Sequential
    name: coarse
    repeat: 2
    layers:
      - {type: Convolution, name: conv, num_output: 64, kernel_size: 3, pad: 1, bias: false}
      - {type: BatchNorm, name: norm}
      - {type: ReLU}
  - {type: Pooling, pool: max, kernel_size: 2}
  - {type: Linear, num_output: 128}
  - {type: ReLU}
  - {type: Dropout, ratio: 0.2}
  - {type: Linear, num_output: 10}
  - {type: SoftmaxCrossEntropy, label_smoothing: 0.05}
solver: {type: AdamW, base_lr: 3e-3, weight_decay: 0.05, lr_policy: one_cycle}
train: {epochs: 8}
