"""Tiny targets and drafts."""

import torch

FEW_TOKENS = 9


def blur(model, folder, noise=0.03):
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=noise)
    model.save_pretrained(folder)


def small_prompts(*lengths):
    generator = torch.manual_seed(1)
    return [torch.randint(FEW_TOKENS, (n,), generator=generator).tolist() for n in lengths]
