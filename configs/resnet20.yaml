# ResNet-20 on CIFAR-10 (He et al., 2016), with 1x1 shortcuts where it strides.
data:
  dataset: cifar10
  batch_size: 128
  mean: [125.3, 123.0, 113.9]
  std: [0.247, 0.243, 0.262]
  augment: {pad: 4, flip: true}
net:
  - {type: Convolution, name: stem, num_output: 16, kernel_size: 3, pad: 1, bias: false, params: &he {weight: {init: msra}}}
  - {type: BatchNorm, name: stem_norm}
  - {type: ReLU}
  - type: Sequential
    name: stage1
    repeat: 3
    layers:
      - type: Residual
        name: block
        layers:
          - {type: Convolution, name: conv1, num_output: 16, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm1}
          - {type: ReLU}
          - {type: Convolution, name: conv2, num_output: 16, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm2}
      - {type: ReLU}
  - type: Residual
    name: down2
    layers:
      - {type: Convolution, name: conv1, num_output: 32, kernel_size: 3, pad: 1, stride: 2, bias: false, params: *he}
      - {type: BatchNorm, name: norm1}
      - {type: ReLU}
      - {type: Convolution, name: conv2, num_output: 32, kernel_size: 3, pad: 1, bias: false, params: *he}
      - {type: BatchNorm, name: norm2}
    shortcut:
      - {type: Convolution, name: project, num_output: 32, kernel_size: 1, stride: 2, bias: false, params: *he}
      - {type: BatchNorm, name: project_norm}
  - {type: ReLU}
  - type: Sequential
    name: stage2
    repeat: 2
    layers:
      - type: Residual
        name: block
        layers:
          - {type: Convolution, name: conv1, num_output: 32, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm1}
          - {type: ReLU}
          - {type: Convolution, name: conv2, num_output: 32, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm2}
      - {type: ReLU}
  - type: Residual
    name: down3
    layers:
      - {type: Convolution, name: conv1, num_output: 64, kernel_size: 3, pad: 1, stride: 2, bias: false, params: *he}
      - {type: BatchNorm, name: norm1}
      - {type: ReLU}
      - {type: Convolution, name: conv2, num_output: 64, kernel_size: 3, pad: 1, bias: false, params: *he}
      - {type: BatchNorm, name: norm2}
    shortcut:
      - {type: Convolution, name: project, num_output: 64, kernel_size: 1, stride: 2, bias: false, params: *he}
      - {type: BatchNorm, name: project_norm}
  - {type: ReLU}
  - type: Sequential
    name: stage3
    repeat: 2
    layers:
      - type: Residual
        name: block
        layers:
          - {type: Convolution, name: conv1, num_output: 64, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm1}
          - {type: ReLU}
          - {type: Convolution, name: conv2, num_output: 64, kernel_size: 3, pad: 1, bias: false, params: *he}
          - {type: BatchNorm, name: norm2}
      - {type: ReLU}
  - {type: Pooling, pool: average, global_pooling: true}
  - {type: Linear, name: classifier, num_output: 10}
  - {type: SoftmaxCrossEntropy}
solver:
  type: Momentum
  base_lr: 0.1
  weight_decay: 1e-4
  lr_policy: {type: multistep, steps: [32000, 48000], gamma: 0.1}
train: {max_iter: 64000}
