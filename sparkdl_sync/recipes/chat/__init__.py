"""The recipe `finetune-chat`: a language model learns to write responses."""
