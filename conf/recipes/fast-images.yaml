# The quickest way to an accurate model of images of 28 to 64 pixels. Larger ones are scaled down to 64.
# The values were chosen on Fashion-MNIST, with 50,000 of its training images against the other 10,000.
model: small-convnet
epochs: 3
# Few images, or a large batch, get more epochs.
min_steps: 400
batch_size: 256
micro_batch: 64
label_smoothing: 0.1
lr:
  base: 0.04
  base_batch: 256
  scaling: sqrt
  warmup_from: 0
  warmup_epochs: 0.3
  # The rate falls to zero in a straight line.
  decay: polynomial
  power: 1
optimizer:
  name: muon
  momentum: 0.85
  nesterov: true
  weight_decay: 0.05
  adamw_lr: 0.005
image:
  pipeline: small
  # Shifts slow a short run down, and keep a longer one from learning the images by heart.
  plain_epochs: 3
  shift: 1
  mean: [0.5, 0.5, 0.5]
  std: [0.25, 0.25, 0.25]
