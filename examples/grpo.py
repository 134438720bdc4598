"""A few steps of GRPO, with spd as the sampler. The model is rewarded for sums that are right and short.

python examples/grpo.py [model] [steps]
"""

import random
import re
import sys

import torch
from transformers import AutoModelForCausalLM

from spd import LLM, SamplingParams

PROMPTS, GROUP, MAX_TOKENS, LEARNING_RATE = 4, 8, 24, 2e-5


def reward(text: str, tokens: int, answer: int) -> float:
    return (re.findall(r"\d+", text)[-1:] == [str(answer)]) - tokens / MAX_TOKENS


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "6") -> None:
    device, choose = "cuda" if torch.cuda.is_available() else "cpu", random.Random(0)
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0)
    with LLM(name, max_context=256, max_batch=PROMPTS * GROUP) as llm:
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
                for choice, advantage in zip(result.choices, advantages.tolist(), strict=True):
                    tokens = torch.tensor(prompt + choice.token_ids, device=device)
                    logits = policy(tokens[None, :-1], logits_to_keep=len(choice.token_ids)).logits[0]
                    logprobs = logits.log_softmax(1).gather(1, tokens[len(prompt) :, None])[:, 0]
                    # The sampler's weights are rounded to its dtype, for which this ratio corrects.
                    log_ratio = logprobs - logprobs.new_tensor([entry["logprob"] for entry in choice.logprobs or ()])
                    (-advantage * log_ratio.exp().clamp(max=2).mean() / (PROMPTS * GROUP)).backward()
                    gap += log_ratio.abs().mean().item() / (PROMPTS * GROUP)
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.empty_cache()
            llm.update_weights(policy.named_parameters())
            llm.wake_up()
            print(f"step {step + 1}: mean reward {mean_reward:.3f}, logprobs differ by {gap:.6f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
