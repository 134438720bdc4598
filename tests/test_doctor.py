"""`task=doctor` plans large models for cards that are not here, from their configs alone."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from spd.configs.schema import Config, DoctorConfig, PipelineConfig, SpeculationConfig
from spd.engine.bench.shapes import SHAPES
from spd.engine.planning.needs import rank_needs
from spd.engine.planning.plan import make_plan
from spd.engine.tasks.doctor import doctor
from spd.stages.errors import InputError
from tests.conftest import SHARED
from tests.test_quantised import NAMES, SAMPLES

LLAMA_70B = SHAPES["llama-70b"] | {"dtype": "bfloat16"}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
GPT_OSS_120B = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}  # transformers' defaults


@pytest.fixture
def ask(tmp_path, capsys):
    def ask(shape, memory_gb, stages=None, cards=None, links=None, **settings):
        (tmp_path / "config.json").write_text(json.dumps(shape))
        settings |= {"doctor": DoctorConfig(memory_gb, cards, links), "pipeline": PipelineConfig(stages)}
        return doctor(Config("doctor", str(tmp_path), **settings)), capsys.readouterr().out

    return ask


@pytest.mark.parametrize(
    ("shape", "quantization", "memory_gb", "fewest", "gigabytes"),
    [
        (LLAMA_70B, None, 80, 2, 141.1),
        (LLAMA_70B, None, 24, 7, 141.1),
        (LLAMA_70B, "int8", 80, 1, 72.7),
        (LLAMA_70B | AWQ, None, 24, 2, 40.0),
        (GPT_OSS_120B, None, 40, 2, 68.8),
    ],
)
def test_the_fewest_stages_and_the_packed_sizes(ask, shape, quantization, memory_gb, fewest, gigabytes):
    code, shown = ask(shape, memory_gb, quantization=quantization)
    weights = [float(size) for size in re.findall(r"(\d+\.\d\d) GB", shown)]
    assert code == 0 and f"pipeline.stages={fewest}" in shown
    assert len(weights) == fewest and sum(weights) == pytest.approx(gigabytes, abs=0.1)
    if fewest > 1:
        code, shown = ask(shape, memory_gb, fewest - 1, quantization=quantization)
        assert code == 1 and f"pipeline.stages={fewest}" in shown


@pytest.mark.parametrize(
    ("shape", "settings", "advised"),
    [
        (LLAMA_70B, {}, ["quantization=int8"]),
        (LLAMA_70B, {"dtype": "float32"}, ["dtype=bfloat16", "quantization=int8"]),
        (LLAMA_70B, {"quantization": "fp8"}, ["quantization=int4"]),
        (LLAMA_70B | AWQ, {}, []),
    ],
)
def test_the_advice_fits_the_case(ask, shape, settings, advised):
    code, shown = ask(shape, 24, 1, **settings)
    assert code == 1 and "more stages" in shown and re.findall(r"(?:dtype|quantization)=\w+", shown) == advised


def test_slower_links_get_more_stages(ask):
    best = {}
    for links in ("nvlink", "nvlink:4", "PCIe", "network"):
        _, shown = ask(
            LLAMA_70B if "nvlink" in links else SHAPES["llama-8b"], 80, cards=8, links=links, max_context=4096
        )
        best[links] = int(re.search(r"launch.py model=\S+ max_context=4096 pipeline.tensor_parallel=(\d)", shown)[1])
        assert ("--nnodes 2" in shown and "--nproc-per-node 4" in shown) == (links == "nvlink:4")
    assert best["nvlink"] == 8 and best["nvlink:4"] == 4 and best["network"] <= best["PCIe"] < 8
    assert "Use at most 64" in ask(LLAMA_70B, 80, cards=128, links="pcie:8")[1]


@pytest.mark.parametrize(("cards", "links"), [(8, None), (None, "pcie"), (8, "usb"), (8, "pcie:3"), (8, "pcie:0")])
def test_cards_that_are_described_badly(ask, cards, links):
    with pytest.raises(InputError, match=r"doctor\.links"):
        ask(LLAMA_70B, 80, cards=cards, links=links)


def test_the_links_of_this_machine_are_measured(cuda, llama, capsys):
    assert doctor(Config("doctor", llama, device="cuda")) == 0
    assert re.search(r"cards over pcie-no-peer(.|\n)*torchrun --nproc-per-node", capsys.readouterr().out)


def test_a_card_that_holds_no_layer(ask):
    code, shown = ask(LLAMA_70B, 1)
    assert code == 1 and "No number of stages fits" in shown


@pytest.mark.parametrize("name", [name for name in NAMES if "block" not in name])  # We keep scales by row.
def test_the_planned_size_is_about_the_checkpoints(name):
    (needs,) = rank_needs(*make_plan(Config(model=str(SAMPLES / name), device="cpu"), None))
    stored = [x for name, x in load_file(SAMPLES / name / "model.safetensors").items() if x.dim() > 1]
    assert needs.weights == pytest.approx(sum(x.nbytes for x in stored), rel=0.07)


@pytest.mark.parametrize(
    ("shape", "rows"), [(LLAMA_70B, 512), (SHAPES["qwen3-30b-a3b"], 2048), (GPT_OSS_120B, 4096)], ids=[0, 16, 32]
)
def test_a_prefill_chunk_grows_with_the_share_of_experts_that_a_row_leaves_idle(tmp_path, shape, rows):
    (tmp_path / "config.json").write_text(json.dumps(shape))
    config = Config("doctor", str(tmp_path), doctor=DoctorConfig(80), pipeline=PipelineConfig(4))
    assert make_plan(config, None)[0].max_rows == rows


PUBLISHED = sorted(path.stem for path in SHARED.glob("published/configs/*.json") if "hf_quant" not in path.name)


@pytest.mark.parametrize("name", PUBLISHED or ["absent"])
def test_a_published_config_is_planned(ask, shared, tmp_path, name):
    folder = shared / "published/configs"
    for path in folder.glob(f"{name}.hf_quant_config.json"):
        shutil.copy(path, tmp_path / "hf_quant_config.json")
    config = json.loads((folder / f"{name}.json").read_text())
    code, shown = ask(config, 2000, speculation=SpeculationConfig("none" if name == "DeepSeek-V3" else "auto"))
    assert code == 0 and ("quantised" in shown) == bool(re.search("FP[48]|W4A16|gpt-oss|DeepSeek|Kimi|MiniMax", name))
    if gigabytes := {"Llama-3.1-70B-Instruct-FP8": 72.7, "DeepSeek-V3": 694.5}.get(name):
        assert float(re.search(r"(\d+\.\d\d) GB", shown)[1]) == pytest.approx(gigabytes, rel=0.002)
    if name == "DeepSeek-V3":  # 61 layers of 576 values in bfloat16
        assert f"{61 * 576 * 2 / 1000:.1f} MB" in shown
    if (
        name == "DeepSeek-V4-Flash"
    ):  # In 21 layers 640 values for 4 tokens, in 20 layers 512 for 16, and the MTP layer's
        assert f"window of 128, 1k tokens take {(21 * 160 + 20 * 32 + 1024) * 2 / 1000:.1f} MB" in shown
