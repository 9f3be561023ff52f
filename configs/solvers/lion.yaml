# Steps by the sign alone, so it wants a lower rate and more decay than AdamW.
type: Lion
base_lr: 5e-4
weight_decay: 0.1
lr_policy: cosine
