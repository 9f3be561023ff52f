# Adam in the eigenbases of each tensor's gradients: fewer steps, each of which costs more.
type: SOAP
base_lr: 5e-3
max_precond_dim: 256
lr_policy: wsd
