# A small vision transformer on the bundled digits, cut into 16 patches.
data: {dataset: digits, batch_size: 32}
net:
  - {type: Convolution, name: patches, num_output: 48, kernel_size: 2, stride: 2}
  - {type: Reshape, shape: [48, -1]}
  - {type: PositionEmbedding, params: {weight: {init: {type: gaussian, std: 0.5}}}}
  - {type: Transformer, num_heads: 4, repeat: 2, dropout: 0.1}
  - {type: LayerNorm, over: channels}
  - {type: Pooling, pool: average, global_pooling: true}
  - {type: Linear, num_output: 10}
  - {type: SoftmaxCrossEntropy}
solver: {type: AdamW, base_lr: 3e-3, lr_policy: {type: cosine, warmup: 20}}
train: {epochs: 30}
