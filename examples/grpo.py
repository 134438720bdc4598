"""A few steps of GRPO, with spd as the sampler. The model is rewarded for sums that are right and short.

python examples/grpo.py [model] [steps]
"""

import random
import re
import sys
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from spd import LLM, SamplingParams

PROMPTS, GROUP, MAX_TOKENS, LEARNING_RATE = 4, 8, 24, 5e-6


def reward(text: str, tokens: int, answer: int) -> float:
    return (re.findall(r"\d+", text)[-1:] == [str(answer)]) - tokens / MAX_TOKENS


def padded(rows: list[list[Any]], device: str) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "6") -> None:
    device, choose = "cuda" if torch.cuda.is_available() else "cpu", random.Random(0)
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0)
    # In 16 bits, the sampler would round away most of such small steps.
    with LLM(name, dtype="float32", max_context=256, max_batch=PROMPTS * GROUP) as llm:
        tokenizer = llm.get_tokenizer()
        for step in range(int(steps)):
            sums = [(choose.randint(2, 20), choose.randint(2, 20)) for _ in range(PROMPTS)]
            chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
            sampling = SamplingParams(temperature=1, seed=step, n=GROUP, max_tokens=MAX_TOKENS, logprobs=0)
            results = llm.generate(prompts, sampling)

            llm.sleep()
            mean_reward = gap = 0.0
            for prompt, numbers, result in zip(prompts, sums, results, strict=True):
                rewards = torch.tensor([reward(x.text, len(x.token_ids), sum(numbers)) for x in result.choices])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
                mean_reward += rewards.mean().item() / PROMPTS
                answers = padded([choice.token_ids for choice in result.choices], device)  # [group, tokens]
                sampled = padded([[entry["logprob"] for entry in x.logprobs or ()] for x in result.choices], device)
                is_token = padded([[1.0] * len(choice.token_ids) for choice in result.choices], device)
                tokens = torch.cat([answers.new_tensor(prompt).expand(GROUP, -1), answers[:, :-1]], 1)
                logits = policy(tokens, logits_to_keep=answers.shape[1]).logits
                # A sampler that rounds the weights to its dtype has other probabilities, for which this ratio corrects.
                log_ratio = logits.log_softmax(2).gather(2, answers[..., None])[..., 0] - sampled
                shares = is_token / is_token.sum(1, keepdim=True) / (PROMPTS * GROUP)
                (-advantages.to(device)[:, None] * shares * log_ratio.clamp(max=0.7).exp()).sum().backward()
                gap += (shares * log_ratio.abs()).sum().item()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            llm.update_weights(policy.named_parameters())
            llm.wake_up()
            print(f"step {step + 1}: mean reward {mean_reward:.3f}, logprobs differ by {gap:.6f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
