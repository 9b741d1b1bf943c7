# A Hugging Face decoder on prompts and responses, or on conversations. `model` is its name on the hub, or a folder.
# lr.base is 0.0001, or 0.001 with lora.rank.
domain: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A small table gets more epochs, up to 100, until it has had min_steps.
epochs: 2
min_steps: 30
batch_size: 16
micro_batch: 4
best: auto
clip_norm: 1
noise_every: 0
text:
  max_tokens: 1024
lr:
  base_batch: 16
  scaling: sqrt
  warmup_from: 0
  warmup_epochs: 0.1
  decay: polynomial
  power: 1
optimizer:
  name: adamw
  weight_decay: 0
