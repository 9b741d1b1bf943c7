# ResNet-50 in 37 epochs, with the settings of NVIDIA's MLPerf Training v2.0 submission for one DGX A100
# (mlcommons/training_results_v2.0, config_DGXA100.sh), whose target is 75.9% top-1. It has not been run here.
# Ours differs in batch norm over 32 images, not 408, and in the zeroed last scales of imagenet-1h.
model: resnet50
epochs: 37
batch_size: 3264
micro_batch: 32
label_smoothing: 0.1
lr:
  base: 10.5
  base_batch: 3264
  scaling: sqrt
  warmup_from: 0
  warmup_epochs: 2
  decay: polynomial
  power: 2
optimizer:
  name: lars
  momentum: 0.9
  trust: 0.001
  weight_decay: 0.00005
image:
  pipeline: photo
  size: 224
  flip: true
