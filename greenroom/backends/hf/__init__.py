"""What language models and encoders share: checkpoints, tokenizers, layers and kernels."""
