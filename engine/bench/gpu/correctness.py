"""The checks of `make gpu-check`. Each returns what it found, or raises."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

import spd
from spd.comm.store import LOOPBACK, Store
from spd.configs.schema import SamplingParams
from spd.engine.bench.gpu.shapes import Shape, model_folder
from spd.engine.bench.gpu.stage_probe import TREE_ROWS, StageProbe
from spd.engine.llm import LLM
from spd.stages.backends.choice import obstacle
from spd.stages.families import describe_model

TOLERANCE = 0.03  # the error allowed in bfloat16, relative to the norm of the logits
PROMPT, TOKENS = 300, 64
NCCL_SECONDS = 240

Route = tuple[str, bool]  # the kernels' name, and whether they run in CUDA graphs


class Skipped(Exception):
    pass


def require_kernels(kernels: str, shape: Shape, device: torch.device) -> None:
    if reason := obstacle(kernels, torch.bfloat16, describe_model(shape), device.type):
        raise Skipped(reason)


@torch.inference_mode()
def own_checks(shape: Shape, device: torch.device) -> str:
    """Runs the self-checks that the Triton backend makes as it loads."""
    require_kernels("triton", shape, device)
    backend: Any = StageProbe(shape, device, "triton", True, PROMPT).backend
    backend.sampler  # noqa: B018 - it is checked when it is first asked for
    if backend.failed:
        raise AssertionError(f"these failed: {'; '.join(backend.failed)}")
    return f"all pass, and early launch is {'on' if backend.card.early else 'off'}"


@torch.inference_mode()
def same_logits(shape: Shape, device: torch.device, tested: Route, reference: Route) -> str:
    """Compares the two routes' logits for a prompt, a single token, a chain of drafts and a tree."""
    require_kernels(tested[0], shape, device)

    def logits(kernels: str, graphs: bool) -> list[torch.Tensor]:
        probe = StageProbe(shape, device, kernels, graphs, PROMPT + 4)
        packets = [(0, PROMPT), (PROMPT, 1), (PROMPT + 1, 3), (PROMPT + 4, TREE_ROWS, 2)]
        return [probe.logits(probe.packet(*packet)).float().cpu() for packet in packets]

    pairs = zip(logits(*tested), logits(*reference), strict=True)
    error = float(torch.stack([(ours - right).norm() / right.norm() for ours, right in pairs]).max())
    if not error < TOLERANCE:
        raise AssertionError(f"the logits differ by {error:.1%}")
    return f"the logits differ by {error:.2%} at most"


def same_bits(shape: Shape, device: torch.device, prompts: int = 8) -> str:
    """Checks that tokens and logprobs are identical alone, in a batch, and with speculation on two stages.

    It runs in bfloat16, where random weights have more near-ties than trained ones. Half of the prompts are sampled.
    """
    require_kernels("triton", shape, device)
    batch = [[1 + index, 2, 3] * (1 + index * PROMPT // (3 * prompts)) for index in range(prompts)]
    settings = [
        SamplingParams(max_tokens=TOKENS, logprobs=0, temperature=0.7 * (index % 2), top_p=0.9, seed=index)
        for index in range(prompts)
    ]
    fixed: dict[str, Any] = {"device": device.type, "kernels": "triton", "transport": "local"}
    engines: dict[str, dict[str, Any]] = {
        "alone": {"speculation": "none", "max_batch": 1},
        "in a batch": {"speculation": "none", "max_batch": prompts},
        "with auto on 2 stages": {"speculation": "auto", "stages": 2, "width": 8, "max_batch": 2},
    }
    logprobs, accepted = {}, 0
    with model_folder(shape) as folder:
        for name, engine in engines.items():
            with LLM(folder, max_context=PROMPT + TOKENS + 3, **fixed, **engine) as llm:
                if "width" in engine:
                    llm.generate(batch, settings)  # this first run teaches the lookup what to draft
                results = llm.generate(batch, settings)
            logprobs[name] = [result.logprobs for result in results]
            accepted += sum(result.stats["accepted"] for result in results)
            if logprobs[name] != logprobs["alone"]:
                raise AssertionError(f"the tokens or logprobs {name} differ from those alone")
    if not accepted:
        raise AssertionError("no draft was accepted")
    return f"the same tokens and logprobs alone, in a batch, and with {accepted} drafts accepted"


def text(folder: str, device: str, stages: int, transport: str) -> list[list[int]]:
    """Generates the same answer twice, so that the lookup can draft the second from the first.

    It runs in float32, so that near-ties resolve the same way in every run.
    """
    engine: dict[str, Any] = {"width": 4, "dtype": "float32", "max_batch": 2, "max_rows": 16, "max_context": 256}
    with LLM(folder, stages, transport=transport, device=device, **engine) as llm:
        results = [llm.generate([[1, 2, 3]], SamplingParams(max_tokens=TOKENS))[0] for _ in range(2)]
    if not results[1].stats["accepted"]:
        raise AssertionError("no draft was accepted")
    return [result.token_ids for result in results]


def same_text(shape: Shape, device: torch.device, transport: str) -> str:
    """Checks that two stages give the same text as one. `transport` is `local`, `auto` or `one card`."""
    if transport == "auto" and torch.cuda.device_count() < 2:
        raise Skipped("it needs two GPUs")
    with model_folder(shape) as folder:
        ours = _on_one_card(folder, device) if transport == "one card" else text(folder, device.type, 2, transport)
        if ours != (expected := text(folder, device.type, 1, "local")):
            raise AssertionError(f"the texts differ: {ours} and {expected}")
    return "the same text, with drafts accepted"


def _on_one_card(folder: str, device: torch.device) -> list[list[int]]:
    """Runs two NCCL ranks on one GPU.

    NCCL normally refuses that. Given different host ids, it treats the ranks as two machines and uses sockets.
    """
    store = Store.host()  # stands in for torchrun's store
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, "-m", __name__, folder, device.type]
    with TemporaryFile("w+") as log, ExitStack() as cleanup:
        ranks = []
        for rank in ("0", "1"):
            environment = os.environ | shared | {"RANK": rank, "NCCL_HOSTID": f"spd-{rank}"}
            home = Path(spd.__file__).parent.parent  # so that they import this very copy
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=environment, cwd=home, stderr=log)))
            cleanup.callback(ranks[-1].kill)
        if any(rank.wait(NCCL_SECONDS) for rank in ranks):
            log.seek(0)
            raise RuntimeError(f"a rank failed:\n{log.read()[-3000:]}")
    return json.loads(Path(folder, "1.json").read_text())


if __name__ == "__main__":  # a rank of `_on_one_card`
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(text(sys.argv[1], sys.argv[2], 2, "auto")))
