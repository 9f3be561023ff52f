# Seeks flat minima, with two passes an update. Lookahead and Cautious go around a solver in the same way.
type: SAM
rho: 0.05
solver: {type: AdamW, base_lr: 3e-3, lr_policy: cosine}
