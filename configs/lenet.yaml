# LeNet with Caffe's recipe, on Fashion-MNIST.
data: {dataset: fashion-mnist, batch_size: 64}
net:
  - type: Convolution
    name: conv1
    num_output: 20
    kernel_size: 5
    params: &recipe
      weight: {init: xavier}
      bias: {lr_mult: 2, decay_mult: 1}
  - {type: Pooling, name: pool1, pool: max, kernel_size: 2}
  - {type: Convolution, name: conv2, num_output: 50, kernel_size: 5, params: *recipe}
  - {type: Pooling, name: pool2, pool: max, kernel_size: 2}
  - {type: Linear, name: ip1, num_output: 500, params: *recipe}
  - {type: ReLU, name: relu1}
  - {type: Linear, name: ip2, num_output: 10, params: *recipe}
  - {type: SoftmaxCrossEntropy, name: loss}
solver:
  type: Momentum
  base_lr: 0.01
  momentum: 0.9
  weight_decay: 5e-4
  lr_policy: {type: inv, gamma: 1e-4, power: 0.75}
train: {max_iter: 10000, val_interval: 1000}
