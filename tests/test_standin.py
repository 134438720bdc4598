"""The stand-in for CUDA catches a planted fault of each kind, and lets the mended program pass."""

import json

import pytest
import torch

from spd.stages.backends.triton.kernels.card import Gpu
from spd.stages.backends.triton.kernels.norm import TritonNorm
from tests import standin
from tests.processes import ROOT, run, torchrun
from tests.standin import streams
from tests.standin.memory import CudaFault


@pytest.fixture
def x(cuda):
    return torch.arange(4.0, device="cuda")


def captured(work, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        return graph, work()


def norm_on(x):
    return TritonNorm(torch.ones(x.shape[-1], device=x.device), 0.0, Gpu(x.device))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, x.to("cuda:1")]),
        lambda x: torch.ones(9)[x.long()],
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: norm_on(x.to("cuda:1"))(x.to("cuda:1")),  # a kernel is launched on the current card
        lambda x: x.numpy(),
    ],
)
def test_mixed_devices_are_refused(x, fault):
    with pytest.raises((CudaFault, TypeError), match=r"device|card|numpy"):
        fault(x)


READS = [
    lambda x: x[0].item(),
    lambda x: x.tolist(),
    lambda x: bool(x.any()),
    lambda x: x.cpu(),
    lambda x: x[x > 1],
    lambda x: x[[0, 1]],
    lambda x: x[x.argmax()],
    lambda x: x.long().bincount(),
    lambda x: x.repeat_interleave(x.long()),
    lambda x: torch.tensor([1], device="cuda"),
    lambda x: x.__setitem__(x.long(), 1),
    lambda x: f"{x}",
]


@pytest.mark.parametrize("read", READS)
def test_a_read_from_the_host_is_a_sync_which_a_capture_refuses(x, read):
    x.masked_fill(x > 1, 0)[x.long()].sum().where(x > 0, 1)
    assert streams.counts()["sync"] == 0
    read(x)
    assert streams.counts()["sync"] == 1
    with pytest.raises(CudaFault, match="while a graph is captured"):
        captured(lambda: read(x))


def test_a_graph_runs_nothing_as_it_records_and_replays_on_the_same_buffers(x):
    inputs = {"x": x, "step": 1}
    graph, y = captured(lambda: inputs["x"].add_(inputs["step"]) * 2)
    assert x.tolist() == [0, 1, 2, 3]
    inputs.update(x=x.clone(), step=5)  # The graph knows nothing of these.
    graph.replay()
    assert y.tolist() == [2, 4, 6, 8] and inputs["x"].tolist() == [0, 1, 2, 3]


def test_a_graph_notices_a_buffer_that_has_been_freed(cuda):
    buffers = [torch.ones(4, device="cuda")]
    graph, _ = captured(lambda: buffers[0] + 1)
    graph.replay()
    buffers[0] = torch.ones(4, device="cuda")
    with pytest.raises(CudaFault, match="freed since its capture"):
        graph.replay()


def test_a_graphs_result_does_not_outlast_another_graph_of_its_pool(x):
    pool = torch.cuda.graph_pool_handle()
    (first, y), (second, _) = captured(lambda: x + 1, pool), captured(lambda: x + 2, pool)
    first.replay()
    kept = y.clone()
    second.replay()
    assert kept.sum() == 10 and y.isnan().all()
    del first, second
    with pytest.raises(CudaFault, match="freed with its last graph"):
        captured(lambda: x + 1, pool)


def test_a_capture_refuses_a_first_compilation_and_a_pageable_upload(x):
    norm = norm_on(x)
    with pytest.raises(CudaFault, match="rms_norm is compiled while"):
        captured(lambda: norm(x))
    expected = norm(x)
    graph, y = captured(lambda: norm(x))
    graph.replay()
    assert torch.equal(y, expected) and y.square().mean().item() == pytest.approx(1)
    with pytest.raises(CudaFault, match="pageable"):
        captured(lambda: x.copy_(torch.ones(4), non_blocking=True))


@pytest.mark.parametrize("waits", [False, True])
def test_an_upload_reads_a_pinned_buffer_as_late_as_it_may(cuda, waits):
    host, uploaded = torch.ones(4, pin_memory=True), torch.cuda.Event()
    y = host.to("cuda", non_blocking=True) * 2
    uploaded.record()
    if waits:
        uploaded.synchronize()
    host.fill_(7)
    assert y.tolist() == [2 if waits else 14] * 4


def test_a_download_arrives_only_with_a_sync(x):
    host = x.to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert host.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("waits", [False, True])
def test_streams_are_in_no_order_unless_one_waits(x, waits):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert x.sum() == (10 if waits else 6)


def test_the_allocator_has_a_limit_and_keeps_what_is_freed(cuda):
    total = cuda[0].total
    large = torch.empty(total * 3 // 4, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(large)
    del large
    assert (torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]) == (0, total // 4)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info() == (total, total)
    assert torch.empty(4, device="cuda:1").isnan().all()


def test_nccl_has_nccls_rules(tmp_path):
    program = ROOT / "tests/programs/planted_nccl.py"
    done = run(*torchrun(3, script=program), tmp_path, **standin.environment(tmp_path, cards=3))
    assert done.code == 0, done.stderr
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    outcomes = {name: " ".join(str(each[name]) for each in found) for name in found[0]}
    assert outcomes.pop("a ring in one group") == "2.0 0.0 1.0"
    assert outcomes.pop("a buffer reused after the wait") == "None 1.0 None"
    assert outcomes.pop("a buffer reused before the wait") == "None 7.0 None"
    assert outcomes.pop("one transfer for each peer") == "None None 1.0"
    assert "deadlock" in outcomes.pop("two transfers for a peer")
    assert "deadlock" in outcomes.pop("both send first")
    assert outcomes.pop("a collective after a transfer") == "3.0 3.0 3.0"
    assert "deadlock" in outcomes.pop("a collective beside a transfer")
    assert "sent 4 x torch.float32, and 3 x" in outcomes.pop("sizes that differ")
    assert "contiguous tensors on the rank's own card" in outcomes.pop("a host tensor")
    assert outcomes.pop("two ranks on a card").count("Duplicate GPU") == 3 and not outcomes
