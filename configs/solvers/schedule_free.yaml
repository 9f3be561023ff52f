# An average of the weights takes the place of a decaying rate, so a run can stop or go on at any point.
type: ScheduleFree
base_lr: 0.01
lr_policy: {type: fixed, warmup: 1 epoch}
