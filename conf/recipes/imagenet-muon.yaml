# ResNet-50 on ImageNet with newer methods. It has not been run, and its values have not been tuned together.
# - Muon's rate and momentum are its authors' defaults (Jordan et al., 2024, github.com/KellerJordan/Muon).
# - The mixing and RandAugment's magnitude are those of the 100-epoch procedure A3 of Wightman et al.
#   (arXiv 2110.00476), whose 6 of 10 is 18 of our 30. So is the batch.
# - The smoothing and the erasing are those of torchvision's IMAGENET1K_V2 weights (Vryniotis, 2021).
# - The weight decay and the average's decay are our own choices. The average spans about two epochs.
model: resnet50
epochs: 100
batch_size: 2048
micro_batch: 32
label_smoothing: 0.1
mixup: 0.1
cutmix: 1
ema: 0.999
lr:
  base: 0.02
  base_batch: 2048
  scaling: sqrt
  warmup_from: 0
  warmup_epochs: 5
  decay: cosine
optimizer:
  name: muon
  momentum: 0.95
  weight_decay: 0.01
image:
  pipeline: photo
  size: 224
  flip: true
  randaugment: 18
  erase: 0.1
