# Orthogonalised momentum for matrices, and AdamW for the rest.
type: Muon
base_lr: 5e-3
adjust_lr: match_rms_adamw
lr_policy: cosine
