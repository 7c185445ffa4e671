"""Trains a 7B Llama on random tokens. It is written for a large GPU, and needs none to say whether it fits.

memcallbacks run --gpu a100-80gb examples/unedited/llama.py
memcallbacks run --gpu l40s examples/unedited/llama.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(LlamaConfig()).to(torch.bfloat16).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(10_000):
    tokens = torch.randint(model.config.vocab_size, (1, 2048)).cuda()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.save_pretrained("llama")
