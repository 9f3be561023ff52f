# A matrix's history is one row and one column. The rate is relative to the size of each tensor's weights.
type: Adafactor
base_lr: 0.03
lr_policy: {type: wsd, warmup: 1 epoch}
