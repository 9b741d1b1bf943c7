# Matrix factorisation. Import recipe.py first, which registers the domain.
domain: ratings
model: dot-product
epochs: 30
batch_size: 64
micro_batch: 16
data:
  features: [user, item]
  label_column: rating
  task: regression
lr:
  base: 0.05
  scaling: none
  warmup: none
optimizer:
  name: adamw
