"""What users run on GPUs, as real processes on the stand-in for CUDA: Triton kernels, graphs and NCCL."""

import json
import signal
import sys
from pathlib import Path

import pytest

from tests import models, standin
from tests.heads import random_arbitrator, random_flex, random_head
from tests.processes import ROOT, SPD, Run, count_lines, free_port, read_lines, run, torchrun, write_lines
from tests.test_eagle_and_mtp import eagle, mtp  # noqa: F401 - fixtures
from tests.test_quantised import SAMPLES
from tests.test_server import Server

ON_CARDS = ROOT / "tests/programs/on_cards.py"
SMALL = ["device=cuda", "dtype=float32", "max_batch=2", "max_rows=8", "max_context=64"]
PROMPTS, TOKENS = [models.random_prompt(3), 2 * models.random_prompt(9, 1)], 24
slow = pytest.mark.slow


class Job:
    """A job's files, and the cards that its processes share."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out.jsonl"
        self.environment = standin.environment(folder, cards=4)

    def of(self, model, prompts=PROMPTS):
        lines = [{"id": index, "prompt_token_ids": each, "max_tokens": TOKENS} for index, each in enumerate(prompts)]
        source = write_lines(self.folder / "in.jsonl", lines)
        self.model, self.prompts = str(model), prompts
        return [f"model={model}", f"input={source}", f"output={self.output}", f"report={self.folder}/report.json"]

    def run(self, *command, limit=300, **environment):
        with Run(*command, **self.environment, **environment) as started:
            assert started.finish(limit) == 0, started.stderr
        return started

    def assert_done(self, answers=None):
        """Returns the report, once the text is transformers' and has come the way of a GPU."""
        answers = answers or [models.greedy(self.model, tuple(prompt), TOKENS) for prompt in self.prompts]
        assert {line["id"]: line["token_ids"] for line in read_lines(self.output)} == dict(enumerate(answers))
        report = json.loads((self.folder / "report.json").read_text())
        settings = report["settings"]
        found = settings["device"], settings["kernels"], settings["pipeline"]["transport"]
        assert found == ("cuda", "Triton kernels and graphs", "NCCL")
        return report

    def assert_ticks(self, ranks, syncs, launches):
        """`launches` is the most work that a tick of the driver has outside graphs."""
        *workers, driver = (json.loads((self.folder / f"ticks-{rank}.json").read_text()) for rank in range(ranks))
        assert not any(each["compilation"] or each["pageable upload"] for each in [*workers, driver])
        assert all(each["sync"] == 0 and each["replay"] == 1 and each["launch"] <= 1 for each in workers), workers
        assert driver["sync"] == syncs and driver["launch"] <= launches, driver


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def four_bit(job, name):
    """Returns a sample's arguments and its unpacked copy's answers. With a dedicated head, it has four ranks."""
    expected = json.loads((SAMPLES / name / "expected.json").read_text())
    return [*job.of(SAMPLES / name, [expected["prompt"]]), "pipeline.dedicated_head=true"], [expected["token_ids"]]


@slow
@pytest.mark.parametrize("method", ["none", "auto", "draft"])
@pytest.mark.parametrize("kind", ["dense", "experts", "hybrid", "4-bit"])
def test_the_first_command_with_its_defaults(job, llama, hybrid, tmp_path, kind, method):
    if kind == "4-bit":
        arguments, answers = four_bit(job, "compressed-w4a16")
        arguments.append("dtype=float32")  # In its own bfloat16, a near-tie falls the other way than in transformers.
    else:
        experts = models.save_model(tmp_path / "experts", "qwen3_moe", **models.EXPERTS)
        arguments, answers = job.of({"dense": llama, "experts": experts, "hybrid": hybrid}[kind]), None
    arguments += [f"speculation={method}", *[f"speculation.model={job.model}"] * (method == "draft")]
    done = run("make", "cuda-standin", "RANKS=4", f"ARGS={' '.join(arguments)}", cwd=ROOT, limit=1200)
    assert done.code == 0 and "failed its check" not in done.stderr, done.stderr
    report = job.assert_done(answers)
    assert report["accepted"] > 10 or method != "draft"


def test_a_head_with_several_taps_on_a_stage(job, llama, tmp_path):
    """Taps that travelled one by one would deadlock under NCCL's scheduling."""
    random_head(llama, tmp_path / "head", [0, 1, 2, 3, 5])
    head = [f"speculation.head={tmp_path}/head", "speculation.width=3", "speculation.passes=0"]
    job.run(*torchrun(4, script=ON_CARDS), *job.of(llama), *SMALL, *head, "pipeline.layers=[2,1,1,1]")
    assert job.assert_done()["accepted"] > 0
    job.assert_ticks(4, syncs=1, launches=4)  # two copies of taps, one into the stage, and a skipped packet's moves


def test_a_hybrid_model_with_a_draft_model_on_two_nodes(job, hybrid):
    arguments = [*job.of(hybrid), *SMALL, "speculation=draft", f"speculation.model={hybrid}", "speculation.width=4"]
    port = free_port()
    first, last = (torchrun(1, "--nnodes", 2, "--node-rank", node, script=ON_CARDS, port=port) for node in range(2))
    with Run(*first, *arguments, "cache.prefix=false", **job.environment, NCCL_HOSTID="first") as other:
        job.run(*last, *arguments, "cache.prefix=false", NCCL_HOSTID="last")
        assert other.finish() == 0, other.stderr
    assert job.assert_done()["accepted"] > 30
    job.assert_ticks(2, syncs=2, launches=0)


def test_two_stages_of_two_ranks_have_their_collectives_in_graphs(job, llama):
    drafts = ["speculation=auto", f"speculation.model={llama}", "speculation.width=3", "speculation.passes=1"]
    job.run(*torchrun(4, script=ON_CARDS), *job.of(llama), *SMALL, *drafts, "pipeline.tensor_parallel=2")
    assert job.assert_done()["accepted"] > 10
    ticks = [json.loads((job.folder / f"ticks-{rank}.json").read_text()) for rank in range(3)]
    assert all(each["sync"] == 0 and each["replay"] == 1 for each in ticks) and ticks[0]["launch"] <= 1


@slow
def test_a_timed_stage_of_two_ranks_with_experts_and_a_dying_one(job):
    arguments, answers = four_bit(job, "awq-experts")
    command = [*torchrun(2, script=ON_CARDS), *arguments[:-1], *SMALL, "pipeline.tensor_parallel=2"]
    with Run(*command, **job.environment, DYING="0", DYING_AT="5") as started:
        assert started.finish(300) != 0
    job.run(*command)
    job.assert_done(answers)


def test_four_bit_experts_with_a_dedicated_head(job):
    arguments, answers = four_bit(job, "awq-experts")
    job.run(*torchrun(3, script=ON_CARDS), *arguments, *SMALL, "speculation=none")
    job.assert_done(answers)
    job.assert_ticks(3, syncs=1, launches=0)


@slow
@pytest.mark.parametrize(
    ("method", "syncs"), [("lookup", 1), ("minedraft", 2), ("flexdraft", 2), ("cospec", 3), ("eagle", 2), ("mtp", 2)]
)
def test_every_other_method(job, request, llama, blurred, tmp_path, method, syncs):
    model, settings = llama, {"width": 3}
    if method in ("eagle", "mtp"):
        drafter = request.getfixturevalue(method)
        model, settings = drafter["model"], settings | {"head": drafter.get("head"), "passes": 1}
    elif method == "flexdraft":
        random_flex(llama, tmp_path / "head")
        settings |= {"head": tmp_path / "head", "confidence": 0}
    elif method == "cospec":  # An arbitrator that must be certain keeps no mismatch.
        random_arbitrator(llama, blurred, tmp_path / "head")
        settings |= {"head": tmp_path / "head", "model": blurred, "threshold": 1}
    elif method == "minedraft":
        settings |= {"model": blurred}
    keys = [f"speculation.{name}={value}" for name, value in settings.items() if value is not None]
    prompts = [[token % 12 for token in prompt] for prompt in PROMPTS]
    job.run(*torchrun(3, script=ON_CARDS), *job.of(model, prompts), *SMALL, f"speculation={method}", *keys)
    assert job.assert_done()["accepted"] > 0
    job.assert_ticks(3, syncs, launches=4)


@slow
def test_spawned_ranks_check_their_kernels_and_a_killed_one_is_named(job, llama):
    command = [*SPD, *job.of(llama, [[index] for index in range(12)]), *SMALL, "pipeline.stages=2", "speculation=none"]
    with Run(*command, **job.environment) as started:
        started.until(lambda: count_lines(job.output) >= 1 or started.process.poll() is not None, 300)
        started.rank(0).send_signal(signal.SIGKILL)
        assert started.finish(limit=60) != 0
    assert "rank 0 was killed by signal 9" in started.stderr and "failed its check" not in started.stderr
    assert all(models.is_greedy(llama, [line["id"]], line["token_ids"]) for line in read_lines(job.output))


def test_a_dying_rank_leaves_no_garbage_and_the_same_command_finishes(job, llama):
    """The driver then waits in a receive, which only an abort ends, and whose buffer is left unfilled."""
    command = [*torchrun(3, script=ON_CARDS), *job.of(llama), *SMALL, "speculation=none", "max_batch=1"]
    with Run(*command, "checkpoint_seconds=0.01", **job.environment, DYING="1") as started:
        assert started.finish() != 0
    assert count_lines(job.output) == 1
    job.run(*command)
    job.assert_done()


SPAWNING = """
import sys
from spd import LLM, RankFailure
from spd.engine.runtime import group

planted = "import torch.distributed as dist; dist.init_process_group = None; "
group.python_command = lambda module, real=group.python_command: [*real(module)[:-1], planted + real(module)[-1]]
try:
    LLM(sys.argv[1], 2, device="cuda")
except RankFailure as failure:
    print(failure)
"""


@slow
def test_an_llm_raises_if_a_rank_fails_while_nccl_starts(job, llama):
    done = job.run(sys.executable, "-c", SPAWNING, llama, limit=100)
    assert "rank 0 failed: TypeError" in done.stdout


@pytest.mark.parametrize("method", ["spd", "flexdraft"])
@slow
def test_training(job, llama, method):
    keys = [f"model={llama}", f"output={job.folder}/head", "task=train", f"speculation={method}"]
    keys += ["train.tokens=200", "train.answer_tokens=20", "train.epochs=2", "train.batch_tokens=100"]
    source = write_lines(job.folder / "in.jsonl", [{"prompt_token_ids": [index, 1]} for index in range(10)])
    done = job.run(*torchrun(2, script=ON_CARDS), *keys, f"input={source}", *SMALL)
    assert "Held-out acceptance" in done.stderr and (job.folder / "head/head.safetensors").exists()
    assert json.loads((job.folder / "ticks-1.json").read_text())["sync"] <= 3  # one, and one for each that ends


@slow
def test_learning_from_a_job(job, llama):
    learning = [f"speculation.learn={job.folder}/learnt", "speculation.learn_share=0.9", "speculation.width=2"]
    job.run(*torchrun(2, script=ON_CARDS), *job.of(llama, [[index] for index in range(60)]), *SMALL, *learning)
    job.assert_done()


@slow
def test_serving(job, chatty):
    command = *torchrun(2, script=ON_CARDS), f"model={chatty}", "task=serve", "serve.port=0", *SMALL
    with Server(*command, **job.environment) as server:
        request = {"model": chatty, "prompt": [1, 2], "max_tokens": 5, "temperature": 0, "guided_regex": "[a-z]{9}"}
        status, answer = server.ready().ask("/v1/completions", request)
        assert status == 200 and answer["choices"][0]["text"].islower() and answer["usage"]["completion_tokens"] == 5
        server.process.terminate()
        server.finish()
    assert "Traceback" not in server.stderr.partition("Received")[0]


@slow
def test_the_benchmark_and_the_doctor(job, llama):
    model, source, _, report = job.of(llama)
    contenders = "bench.contenders=[none,lookup,transformers]"
    job.run(
        *SPD, model, source, report, *SMALL, "task=bench", "pipeline.stages=2", contenders, "bench.rounds=1", limit=900
    )
    assert len(json.loads(Path(report.partition("=")[2]).read_text())["contenders"]) == 3
    assert "fits" in job.run(*SPD, model, "task=doctor", "device=cuda", "pipeline.stages=2").stdout
