# It finds its own step size, so leave base_lr at 1.
type: Prodigy
lr_policy: cosine
