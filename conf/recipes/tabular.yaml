# A table as it is. The model is a small TabM (arXiv 2410.24210), with embeddings for numbers (arXiv 2203.05556).
# The values were chosen on eight public tables, and docs/results.md reports on others.
domain: table
model: tabm
# A small table gets more epochs, up to 100, until it has had min_steps.
epochs: 5
min_steps: 500
micro_batch: 64
best: val_loss
patience: 16
clip_norm: 1
# Unless they are given, batch_size is 256, or 512 from 10,000 rows; ema is up to 0.98; optimizer.adamw_lr is lr.base.
lr:
  base: 0.025
  base_batch: 512
  scaling: sqrt
  warmup_from: 0
  warmup_epochs: 0.5
  decay: cosine
optimizer:
  name: muon
  weight_decay: 0.05
