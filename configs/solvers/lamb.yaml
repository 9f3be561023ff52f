# A step in proportion to each tensor's norm, as in LARS. It suits large batches.
type: LAMB
base_lr: 0.02
weight_decay: 0.01
lr_policy: {type: poly, warmup: 1 epoch}
