"""`AsyncLLM`, and `LLM.as_completed`."""

import asyncio
from dataclasses import replace

import pytest

from spd import AsyncLLM, GenerationError, InputError, RankFailure, SamplingParams
from tests.drafters import local

SAMPLING = SamplingParams(1.0, seed=0, max_tokens=30, stop="a", logprobs=1, prompt_logprobs=1, n=2)
LONG = SamplingParams(ignore_eos=True)
IMPOSSIBLE = {"guided_regex": "ab", "bad_words": ["b"]}


def started(model):
    return AsyncLLM(model, 2, speculation="lookup", width=3, transport="local", dtype="float64", threads=1)


async def until_idle(llm):
    async with asyncio.timeout(30):
        while llm._client.counts["running"] or llm._client.counts["cache_share"]:
            await asyncio.sleep(0.01)


def test_tasks_share_the_batch_and_get_what_llm_gives(chatty):
    prompts, text = ["One", "Two", "Three"], replace(SAMPLING, n=1, logprobs=None, prompt_logprobs=None)
    with local(chatty) as plain:
        expected = [plain.generate(prompt, SAMPLING)[0] for prompt in prompts]

    async def ask(llm):
        async def streamed():
            return "".join([piece async for piece in llm.stream("One", text)])

        return await asyncio.gather(streamed(), *(llm.generate(prompt, SAMPLING) for prompt in prompts))

    with started(chatty) as llm:
        for _ in range(2):  # Each run has another event loop.
            streamed, *results = asyncio.run(ask(llm))
            assert streamed == expected[0].text
            for (result,), right in zip(results, expected, strict=True):
                assert [each.token_ids for each in result.choices] == [each.token_ids for each in right.choices]
                assert result.text == right.text and len(result.prompt_logprobs) == result.usage["prompt_tokens"]
                assert len(result.logprobs) == len(result.token_ids) and result.stats["ticks"] > 0
        assert llm.report()["requests"] == 8


def test_a_cancelled_task_aborts_its_request(chatty):
    async def main():
        async with started(chatty) as llm:
            task, stream = asyncio.create_task(llm.generate(["One", "Two"], LONG)), llm.stream("Three", LONG)
            while llm._client.counts.get("running") != 3:
                await anext(stream)
            task.cancel()
            await stream.aclose()
            await until_idle(llm)
            assert task.cancelled() and llm.report()["requests"] == 0
            with pytest.raises(InputError, match="Prompt 2"):
                await llm.generate(["One", ""])
            with pytest.raises(GenerationError, match="allow no token") as raised:
                await llm.generate(["One", "Two"], [IMPOSSIBLE, {"max_tokens": 3}])
            assert [result.finish_reason for result in raised.value.results] == ["error", "length"]
            stream = llm.stream("Four", LONG)
            await anext(stream)
        with pytest.raises(RankFailure, match="was closed"):
            [piece async for piece in stream]
        with pytest.raises(RuntimeError, match="is closed"):
            await llm.generate("One")

    asyncio.run(main())


def test_a_failed_tick_fails_every_call(chatty, monkeypatch):
    async def main(llm):
        return await asyncio.gather(llm.generate("One"), anext(llm.stream("Two")), return_exceptions=True)

    with started(chatty) as llm:
        monkeypatch.setattr(llm._llm.pipeline.driver, "tick", lambda: 1 / 0)
        assert [type(error) for error in asyncio.run(main(llm))] == [RankFailure] * 2


def test_results_come_as_they_finish(chatty):
    sampling = [{"max_tokens": 40}, IMPOSSIBLE, {"max_tokens": 2}, {"max_tokens": 20}]
    with local(chatty, 2) as llm:
        found = []
        with pytest.raises(GenerationError, match="1 of 4 prompts failed"):
            found.extend(llm.as_completed(["One"] * 4, sampling))
        assert [result.id for result in found] == [3, 4, 1]
        assert found[2].choices == llm.generate("One", sampling[0])[0].choices
        assert next(llm.as_completed(["One", "Two"], [LONG, {"max_tokens": 1}])).id == 2
        llm.generate("One", {"max_tokens": 1})
        assert not llm.pipeline.engine.has_unfinished
