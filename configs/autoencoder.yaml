# Squeezes each digit into 8 numbers and draws it again. The loss compares the drawing with the input.
data: {dataset: digits, batch_size: 32}
net:
  - {type: Convolution, num_output: 16, kernel_size: 4, stride: 2, pad: 1}
  - {type: GELU}
  - {type: Linear, name: code, num_output: 8}
  - {type: Linear, num_output: 512}
  - {type: GELU}
  - {type: Reshape, shape: [32, 4, 4]}
  - {type: Deconvolution, num_output: 1, kernel_size: 4, stride: 2, pad: 1}
  - {type: Sigmoid, name: drawing}
  - {type: MeanSquaredError, inputs: [drawing, data]}
solver: {type: Adam, base_lr: 1e-2, lr_policy: cosine}
train: {epochs: 30}
