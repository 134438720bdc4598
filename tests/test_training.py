"""Training sees what decoding sees, learns something, resumes, and shares its work among ranks."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.configs.schema import Config, PipelineConfig, SpeculationConfig, TrainConfig
from spd.engine.tasks import train as training
from spd.engine.training import distillation
from spd.speculation.methods.spd import copying, network
from spd.speculation.training.corpus import Corpus
from spd.speculation.training.files import write_whole
from spd.speculation.training.fitting import Fitting, Teacher
from spd.speculation.tree import path_tokens
from tests import models
from tests.drafters import local, lone_tree
from tests.heads import random_head, reference_features, spy_on_logits
from tests.processes import run, torchrun, write_lines

QUICK = TrainConfig(tokens=500, answer_tokens=24, epochs=2, batch_tokens=100)


@pytest.mark.parametrize(("layers", "stages", "width"), [(1, 2, 1), (3, 4, 1), (2, 3, 5)])
def test_training_and_decoding_give_the_same_logits(llama, tmp_path, monkeypatch, layers, stages, width):
    monkeypatch.setattr(network, "QUERY_CHUNK", 7)
    anchors = [0, 1, 2, 4, 5]
    trained = random_head(llama, tmp_path, anchors, layers, window=12, copies=layers > 1).double()
    with local(llama, stages, "spd", head=tmp_path, width=width, max_rows=8) as llm:
        seen = spy_on_logits(llm)
        llm.generate([models.random_prompt(20), [3]], SamplingParams(max_tokens=8))
        llm.generate([[*range(96)]], SamplingParams(max_tokens=4))  # Every token has a hint.
    assert len({tuple(view) for _, view, _ in seen}) >= stages
    for tokens, view, logits in seen[:: 1 + len(seen) // 40]:
        teacher = Teacher(torch.arange(96), models.reference(llama).lm_head.weight, torch.ones(32))
        outputs = trained(reference_features(llama, tokens, anchors), 1, view)
        expected = trained.logits(outputs, teacher, copying.hints_along(tokens, len(view) - 1)[-1:])
        torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=0)


def test_hints_name_what_followed_the_longest_match():
    hints = copying.hints_along([5, 6, 7, 5, 6, 8, 6, 5, 6], 0).tolist()
    tokens, kinds = zip(*(divmod(hint, copying.KINDS) for hint in hints), strict=True)
    assert tokens == (0, 0, 0, 6, 7, 0, 8, 6, 8) and kinds == (0, 0, 0, 2, 5, 0, 1, 3, 4)


def test_native_hints_equal_the_reference():
    choose, tree, hints = random.Random(0), lone_tree([0]), copying.Hints()
    for _ in range(150):
        node = tree.root
        for token in tree.tokens[choose.randrange(len(tree.tokens)) :][: choose.choice([0, 1, 3, 40])]:
            node = tree.add(node, token)
        drafts = path_tokens(node)
        assert hints.after(tree, node) == copying.hints_along(tree.tokens + drafts, len(drafts))[-1]
        tree.commit(choose.randrange(6))
        tree.drop_drafts()


def train(model, output, settings=QUICK, stages=2, **others):
    pipeline = PipelineConfig(stages, transport="local")
    training.train(
        Config(
            task="train",
            model=model,
            output=str(output),
            device="cpu",
            threads=1,
            pipeline=pipeline,
            train=settings,
            **others,
        )
    )
    return load_file(output / "head.safetensors")


def test_a_head_trained_from_nothing_is_accepted_on_any_split(llama, tmp_path):
    train(
        llama,
        tmp_path,
        TrainConfig(tokens=6000, answer_tokens=48, epochs=3, batch_tokens=200, learning_rate=0.03),
        stages=1,
    )
    assert json.loads((tmp_path / "config.json").read_text())["training"]["held_out_acceptance"] > 0.2  # chance is 0.01
    prompts = [models.random_prompt(4, seed) for seed in range(6)]
    for stages in (2, 5):
        with local(llama, stages, "spd", head=tmp_path, width=1, dtype="float32") as llm:
            llm.generate(prompts, SamplingParams(max_tokens=40))
            assert llm.report()["acceptance"] > 0.15  # chance is 0.01


def test_a_useless_head_is_not_recommended(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Fitting, "held_out_acceptance", lambda _: 0.0)
    with caplog.at_level("INFO"):
        train(llama, tmp_path, replace(QUICK, tokens=100, epochs=1), stages=1)
    assert "too seldom" in caplog.text and "Use it" not in caplog.text


def test_an_interrupted_fit_resumes_to_the_same_weights(llama, tmp_path, monkeypatch):
    whole, step, steps = train(llama, tmp_path / "whole"), Fitting.train_step, []

    def interrupted(trainer):
        steps.append(trainer.step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(distillation, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Fitting, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(llama, tmp_path / "resumed")
    resumed = train(llama, tmp_path / "resumed")
    assert steps[:5] == [0, 1, 2, 3, 3] and all(torch.equal(whole[name], resumed[name]) for name in whole)
    with pytest.raises(InputError, match=r"another train\.seed"):
        train(llama, tmp_path / "resumed", replace(QUICK, seed=1))
    with pytest.raises(InputError, match="not a training run's folder"):
        train(llama, Path(llama))


def test_the_corpus_holds_the_targets_features_for_prompts_chats_and_invented_questions(chatty, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    source = write_lines(tmp_path / "in.jsonl", [{"messages": chat}, {"prompt": "Why?"}])
    train(chatty, tmp_path / "given", input=str(source))
    train(chatty, tmp_path / "invented", replace(QUICK, tokens=60))
    given, invented = Corpus(tmp_path / "given/work"), Corpus(tmp_path / "invented/work")
    assert sorted(len(given.targets(index)) for index in range(len(given))) == [len(" Hello\n") + 1, 24]
    for example in (given[0], given[1], invented[0]):
        expected = reference_features(chatty, example.tokens[:-1].tolist(), [0, 1, 2, 3])
        torch.testing.assert_close(example.features.double(), expected, atol=0.03, rtol=0)


def test_two_ranks_under_torchrun_learn_what_one_does(llama, tmp_path):
    alone = train(llama, tmp_path)
    for path in [*tmp_path.glob("work/state-*"), tmp_path / "head.safetensors"]:
        path.unlink()
    settings = ["train.tokens=500", "train.answer_tokens=24", "train.epochs=2", "train.batch_tokens=100"]
    done = run(*torchrun(2), "task=train", "speculation=spd", f"model={llama}", f"output={tmp_path}", *settings)
    assert done.code == 0, done.stderr
    torch.testing.assert_close(load_file(tmp_path / "head.safetensors"), alone, atol=0.01, rtol=0.01)


def test_a_training_goes_on_from_a_head(tmp_path):
    samples, settings = Path(__file__).parent / "samples", replace(QUICK, learning_rate=1e-4)
    model, start = str(samples / "model"), SpeculationConfig("spd", str(samples / "head-v1"))
    before, after = load_file(samples / "head-v1/head.safetensors"), train(model, tmp_path, settings, speculation=start)
    assert after.keys() - before.keys() == {"copy_gate.weight", "copy_biases"}
    for name in before.keys() - {"token_ids"}:
        torch.testing.assert_close(after[name], before[name], atol=0.01, rtol=0.01)
    with pytest.raises(InputError, match=r"train\.layers is set by the head"):
        train(model, tmp_path, replace(settings, layers=2), speculation=start)
    with pytest.raises(InputError, match="would overwrite"):
        train(model, tmp_path, settings, speculation=SpeculationConfig("spd", str(tmp_path)))


@pytest.mark.parametrize("head", ["head-v1", "head-v2"])
def test_a_head_of_each_format_still_drafts(head):
    samples = Path(__file__).parent / "samples"
    with local(samples / "model", 2, "spd", head=samples / head, width=1) as llm:
        (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=40))
    assert result.stats == json.loads((samples / f"{head}.stats.json").read_text())
    assert result.stats["accepted"] > 10


def test_flexdraft_weights_and_their_training_folder_of_format_1_still_open(tmp_path, monkeypatch):
    samples = Path(__file__).parent / "samples"
    with local(samples / "model", 2, "flexdraft", head=samples / "flexdraft-v1", parallel_batch=0) as llm:
        (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=40))
    assert result.stats == json.loads((samples / "flexdraft-v1.stats.json").read_text())
    assert result.stats["accepted"] > 5
    shutil.copytree(samples / "flexdraft-work-v1", tmp_path / "work")
    monkeypatch.delattr(Fitting, "train_step")
    settings = TrainConfig(tokens=96, answer_tokens=24, epochs=60.0, rank=16, batch_tokens=24)
    resumed = train(str(samples / "model"), tmp_path, settings, speculation=SpeculationConfig("flexdraft"))
    assert resumed["calibrator.outer.weight"].abs().min() > 0  # it starts at zero


def test_a_training_folder_of_format_1_still_resumes(tmp_path, monkeypatch):
    samples = Path(__file__).parent / "samples"
    folder = shutil.copytree(samples / "work-v1", tmp_path / "head")
    monkeypatch.delattr(Fitting, "train_step")  # its fit was complete
    settings = TrainConfig(tokens=48, answer_tokens=24, batch_tokens=20, epochs=2.0, vocabulary=16)
    assert len(train(str(samples / "model"), folder, settings)["token_ids"]) == 16
    assert len(list(folder.glob("work/shard-*"))) == 1
    assert json.loads((folder / "config.json").read_text())["version"] == 1


def test_saved_weights_get_the_permissions_of_any_new_file_or_keep_their_own(tmp_path):
    path, other = tmp_path / "head.safetensors", tmp_path / "other"
    other.touch()
    for mode in (other.stat().st_mode, 0o100640):
        write_whole(path, lambda partial: save_file({"a": torch.zeros(1)}, partial))
        assert path.stat().st_mode == mode
        path.chmod(0o640)
