# Five ways to a large batch, on Fashion-MNIST. docs/results.md has the outcome, and how each lr.base was chosen.
# A rate is for a batch of 256, and follows the batch by the rule of the method's own paper.
base: fast-images
epochs: 12
sweep:
  seeds: 3
  vary:
    batch_size: [128, 1024, 4096, 8192]
  cases:
    # Goyal et al., arXiv 1706.02677, with the schedule of large-batch-fashion.
    SGD:
      optimizer: {name: sgd, momentum: 0.9, weight_decay: 0.0005}
      lr: {base: 0.02, scaling: linear, warmup_from: null, warmup_epochs: 2, decay: steps, decay_fractions: [0.6, 0.85]}
    clipped SGD:
      clip_norm: 0.25
      optimizer: {name: sgd, momentum: 0.9, weight_decay: 0.0005}
      lr: {base: 0.06, scaling: linear, warmup_from: null, warmup_epochs: 2, decay: steps, decay_fractions: [0.6, 0.85]}
    # You et al., arXiv 1708.03888.
    LARS:
      optimizer: {name: lars, momentum: 0.9, weight_decay: 0.0005}
      lr: {base: 1, scaling: linear, warmup_epochs: 2, power: 2}
    # You et al., arXiv 1904.00962.
    LAMB:
      optimizer: {name: lamb, weight_decay: 0.01}
      lr: {base: 0.015, scaling: sqrt, warmup_epochs: 2}
    # Jordan et al., 2024, with the settings of fast-images.
    Muon: {}
