# Goyal et al., "Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour" (arXiv 1706.02677).
# The number of classes comes from the dataset.
model: resnet50
epochs: 90
batch_size: 8192
micro_batch: 32
lr:
  base: 0.1
  base_batch: 256
  scaling: linear
  warmup: gradual
  warmup_epochs: 5
  decay_epochs: [30, 60, 80]
  decay_factor: 0.1
optimizer:
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0001
image:
  pipeline: photo
  size: 224
  flip: true
