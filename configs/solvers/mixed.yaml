# A solver for each group of tensors. A key may also be a layer's name, or a pattern such as "*.bias".
type: Mixed
lr_policy: cosine
solvers:
  matrices: {type: Lion, base_lr: 5e-4, weight_decay: 0.1}
  rest: {type: Adam, base_lr: 3e-3}
