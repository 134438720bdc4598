"""Real processes that raise, die, hang and are stopped, and the reruns that finish their jobs."""

import os
import signal
import time

import pytest

from spd import LLM, RankFailure, SamplingParams
from tests import models
from tests.drafters import local
from tests.processes import ROOT, SPD, Run, count_lines, free_port, read_lines, run, torchrun, write_lines

FAULTY = ROOT / "tests/programs/faulty.py"
COUNT, TOKENS = 24, 40


@pytest.fixture
def job(llama, tmp_path):
    lines = [{"id": index, "prompt_token_ids": [index, 1], "max_tokens": TOKENS} for index in range(COUNT)]
    source, output = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    return [f"model={llama}", f"input={source}", f"output={output}", "max_batch=1", "speculation=none"], output


def assert_complete(llama, output):
    lines = read_lines(output)
    assert sorted(line["id"] for line in lines) == list(range(COUNT))
    assert all(models.is_greedy(llama, [line["id"], 1], line["token_ids"]) for line in lines)


def ours(stderr):
    return [line for line in stderr.splitlines() if line.startswith("spd: ") and "rank" in line]


@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [
        (2, "0:oom-at-load", "rank 0 ran out of memory"),
        (2, "1:oom-at-load", "rank 1 ran out of memory"),
        (2, "0:oom", "rank 0 ran out of memory"),
        (3, "1:oom", "rank 1 ran out of memory"),
        (2, "1:oom", "rank 1 ran out of memory"),
        (2, "0:hang", "rank 0 hangs"),
    ],
)
@pytest.mark.every(2)
def test_a_failing_rank_is_named_once_and_ends_them_all(job, ranks, fault, cause):
    with Run(*torchrun(ranks, script=FAULTY), *job[0], "pipeline.timeout=3", FAULT=fault) as started:
        started.until(lambda: "Sampling" in started.stderr)
        assert started.finish(limit=33) != 0
    (message,) = ours(started.stderr)
    assert cause in message


@pytest.mark.parametrize(
    ("launcher", "sent", "cause"),
    [
        ("spd", signal.SIGKILL, "rank 1 was killed by signal 9"),
        ("spd", signal.SIGSTOP, "rank 1 hangs"),
        ("torchrun", signal.SIGSTOP, "rank 1 hangs"),
    ],
)
@pytest.mark.every(2)
def test_a_middle_rank_that_is_killed_or_stopped(job, launcher, sent, cause):
    arguments, output = job
    command = torchrun(3) if launcher == "torchrun" else [*SPD, "pipeline.stages=3"]
    with Run(*command, *arguments, "pipeline.timeout=3") as started:
        started.until(lambda: count_lines(output) >= 1)
        started.rank(1).send_signal(sent)
        assert started.finish(limit=33) != 0
    assert cause in ours(started.stderr)[0]


@pytest.mark.parametrize(
    ("fault", "cause"), [("0:oom", "rank 0 ran out"), ("2:hang", "rank 2 hangs"), ("1:oom-at-load", "rank 1 ran out")]
)
@pytest.mark.every(2)
def test_a_failing_shard_is_named_and_not_those_that_wait_for_it(job, fault, cause):
    arguments = *job[0], "pipeline.timeout=3", "pipeline.tensor_parallel=2"
    with Run(*torchrun(4, script=FAULTY), *arguments, FAULT=fault) as started:
        started.until(lambda: "Sampling" in started.stderr)
        assert started.finish(limit=33) != 0
    (message,) = [line for line in ours(started.stderr) if "2 ranks each" not in line]
    assert cause in message


def test_a_job_that_is_killed_interrupted_and_terminated_loses_nothing(llama, job):
    arguments, output = job
    spawning = [*SPD, "pipeline.stages=2"]
    for command, sent in [(spawning, signal.SIGKILL), (spawning, signal.SIGINT), (torchrun(2), signal.SIGTERM)]:
        before = output.read_bytes() if output.exists() else b""
        with Run(*command, *arguments) as started:
            started.until(lambda before=before: count_lines(output) >= before.count(b"\n") + 2)
            started.process.send_signal(sent)
            code = started.finish(limit=30)
        assert code != 0 and output.read_bytes().startswith(before) and count_lines(output) < COUNT
        assert sent == signal.SIGKILL or sent.name in started.stderr
    with output.open("ab") as file:
        file.write(b'{"id": 23, "te')
    assert run(*SPD, *arguments).code == 0
    assert_complete(llama, output)


def test_torchrun_restarts_finish_the_job(llama, job):
    arguments, output = job
    done = run(*torchrun(2, "--max-restarts", 1, script=FAULTY), *arguments, FAULT="0:crash-once")
    assert done.code == 0, done.stderr
    assert "rank 0 failed: RuntimeError: planted" in done.stderr and "2 already done" in done.stderr
    assert_complete(llama, output)


@pytest.mark.slow
def test_two_nodes_with_the_files_on_one_and_a_slow_load_on_the_other(llama, job, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    port, arguments = free_port(), [f"model={llama}", "input=in.jsonl", "output=out.jsonl", "pipeline.timeout=2"]
    first, last = (torchrun(1, "--nnodes", 2, "--node-rank", node, script=FAULTY, port=port) for node in range(2))
    for files, other in [(first, last), (last, first)]:
        with (
            Run(*files, *arguments, cwd=tmp_path, FAULT="0:slow-load") as one,
            Run(*other, *arguments, cwd=tmp_path / "elsewhere", FAULT="0:slow-load") as two,
        ):
            assert (one.finish(), two.finish()) == (0, 0), one.stderr + two.stderr
        assert_complete(llama, job[1])
        assert not list((tmp_path / "elsewhere").iterdir())
        job[1].unlink()


def test_an_llm_survives_idling_and_raises_when_its_rank_dies(llama):
    with LLM(llama, 2, speculation="none", device="cpu", timeout=1) as llm, local(llama) as other:
        time.sleep(2.5)
        settings = SamplingParams(max_tokens=9)
        assert llm.generate([[1]], settings)[0].token_ids == other.generate([[1]], settings)[0].token_ids
        (child,) = llm.pipeline.launcher.group.children
        os.kill(child.pid, signal.SIGKILL)
        with pytest.raises(RankFailure, match="rank 0 was killed by signal 9"):
            llm.generate([[1]], settings)
    with LLM(llama, 2, speculation="none", device="cpu") as llm:
        assert len(llm.generate([[1]], settings)[0].token_ids) == 9
        (child,) = llm.pipeline.launcher.group.children
    assert child.returncode == 0
