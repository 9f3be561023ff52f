# The classic recipe for convolutional nets. Nesterov and SGD take the same options.
type: Momentum
base_lr: 0.05
momentum: 0.9
weight_decay: 5e-4
lr_policy: {type: step, stepsize: 10 epochs, gamma: 0.1}
