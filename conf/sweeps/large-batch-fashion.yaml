# The experiment of Goyal et al. (arXiv 1706.02677) on Fashion-MNIST. docs/results.md has its outcome.
base: small-images
epochs: 12
image:
  flip: true
lr:
  # The same rate for each image as in small-images.
  base: 0.025
  base_batch: 32
  warmup_epochs: 2
  decay_fractions: [0.6, 0.85]
sweep:
  seeds: 3
  cases:
    32 linear scaling: {batch_size: 32}
    1024 linear scaling: {batch_size: 1024}
    1024 no warmup: {batch_size: 1024, lr.warmup: none}
    1024 constant warmup: {batch_size: 1024, lr.warmup: constant}
    1024 sqrt scaling: {batch_size: 1024, lr.scaling: sqrt}
    1024 no scaling: {batch_size: 1024, lr.scaling: none}
    2048 linear scaling: {batch_size: 2048}
    4096 linear scaling: {batch_size: 4096}
    auto: {batch_size: auto}
