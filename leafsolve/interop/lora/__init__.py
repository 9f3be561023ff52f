"""Low-rank adapters of a pretrained model: their targets, merging, and export for PEFT."""
