# Each element is scaled by the size of its recent gradients, as in AdaGrad and AdaDelta.
type: RMSProp
base_lr: 1e-3
rho: 0.9
lr_policy: {type: plateau, factor: 0.5, patience: 2}
