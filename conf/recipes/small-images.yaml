# A small residual network for images of 28 to 64 pixels. Larger ones are scaled down to 64.
model: small-resnet
epochs: 8
batch_size: 128
micro_batch: 32
lr:
  base: 0.1
  base_batch: 128
  scaling: linear
  warmup: gradual
  warmup_epochs: 1
  # Fractions, so that the schedule stretches with epochs.
  decay_fractions: [0.7, 0.9]
  decay_factor: 0.1
optimizer:
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0005
image:
  pipeline: small
  shift: 1
  mean: [0.5, 0.5, 0.5]
  std: [0.25, 0.25, 0.25]
