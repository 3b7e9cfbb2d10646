"""Has transformers write a seeded checkpoint of SmolLM2-135M's shape, and complete a prompt.

Usage: python3 reference.py FOLDER. Beside the checkpoint it writes reference.json, which holds
the prompt, the greedy tokens, and each token's logit and lead over the runner-up.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT = [504, 3575, 282, 4649, 314]
TOKENS = 128


def seeded_model() -> LlamaForCausalLM:
    """A bf16 model whose weights are drawn on the CPU, so that they do not depend on the GPU."""
    config = LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            if weight.dim() == 1:
                weight.uniform_(0.75, 1.25, generator=generator)
                continue
            # Each matrix keeps its input's variance. Larger queries make attention pick out
            # positions; an even average of the past would soon repeat one token.
            gain = 3.0 if "q_proj" in name else 1.0
            reach = gain * (3 / weight.shape[1]) ** 0.5
            weight.uniform_(-reach, reach, generator=generator)
    return model.to(torch.bfloat16)


def main(folder: Path) -> None:
    seeded_model().save_pretrained(folder)

    torch.set_float32_matmul_precision("highest")  # No TF32.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).to(device)
    tokens: list[int] = []
    logits: list[float] = []
    leads: list[float] = []
    inputs, cache = PROMPT, None
    with torch.no_grad():
        for _ in range(TOKENS):
            ids = torch.tensor([inputs], device=device)
            output = model(ids, past_key_values=cache, use_cache=True)
            scores, best = output.logits[0, -1].topk(2)
            tokens.append(int(best[0]))
            logits.append(float(scores[0]))
            leads.append(float(scores[0] - scores[1]))
            inputs, cache = tokens[-1:], output.past_key_values

    reference = {"prompt": PROMPT, "tokens": tokens, "logits": logits, "leads": leads}
    (folder / "reference.json").write_text(json.dumps(reference), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
