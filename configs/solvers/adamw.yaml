# A safe first choice. Adam, AMSGrad, AdaMax, NAdam and RAdam take the same options.
type: AdamW
base_lr: 3e-3
weight_decay: 0.01
clip_gradients: 1.0
lr_policy: {type: cosine, warmup: 1 epoch}
