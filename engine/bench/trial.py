"""A trial is one contender's run in one round. It has its own process, so engines share no threads or memory."""

import multiprocessing
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from spd.comm.transport import RankFailure
from spd.configs.schema import Config
from spd.engine.bench.contenders import Contender
from spd.engine.bench.outcome import Outcome
from spd.engine.jobs.answers import load_checker
from spd.engine.jobs.lines import Line
from spd.engine.planning.plan import choose_device
from spd.engine.requests.prompts import RequestMaker, request_maker
from spd.engine.requests.request import Request
from spd.stages.errors import InputError
from spd.stages.families import describe_model
from spd.stages.loading.source import Source

WARM_UP = {"max_tokens": 4, "min_tokens": 0}
WARM_UP_PROMPT = 64  # tokens
EXIT_SECONDS = 30


@dataclass
class Trial:
    config: Config
    contender: Contender
    sets: dict[str, list[Line]]
    sampling: dict[str, Any]

    def run_apart(self) -> dict[str, Outcome]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=self._answer, args=(theirs,))
        process.start()
        theirs.close()
        try:
            result = ours.recv()
            process.join(EXIT_SECONDS)
        except EOFError:
            raise RankFailure(f"the contender {self.contender.label} crashed or was killed") from None
        finally:
            process.kill()
            process.join()
        if isinstance(result, InputError):
            raise result
        return result

    def run(self) -> dict[str, Outcome]:
        source = Source.of_model(self.config.model, self.config.revision)
        spec = describe_model(source.read_json("config.json"))
        maker = request_maker(source, spec, self.config.tokenizer, self.config.chat_template)
        checker, outcomes = load_checker(self.config.checker), {}
        sets = {name: [self.request(maker, line) for line in lines] for name, lines in self.sets.items()}
        requests = [request for each in sets.values() for request in each]
        first = requests[0]
        warm_up = maker.make(0, first.prompt[:WARM_UP_PROMPT], first.settings | WARM_UP, Line(0, 0).style)
        with self.contender.start(self.config, max(each.max_length for each in [*requests, warm_up])) as engine:
            engine([warm_up])
            for name, lines in self.sets.items():
                start = time.perf_counter()
                outcomes[name] = outcome = engine(sets[name])
                outcome.seconds, outcome.peak_memory = time.perf_counter() - start, self._peak_memory()
                for line, request, output in zip(lines, sets[name], outcome.outputs, strict=True):
                    if (answer := line.metadata.get("answer")) is not None and request.decode:
                        text = request.decode(output) if request.unfinished else request.result().text
                        outcome.right.append(bool(checker(text, answer)))
        return outcomes

    def request(self, maker: RequestMaker, line: Line) -> Request:
        return maker.make(line.id, line.prompt, maker.settings(line.id, self.sampling, line.settings), line.style)

    def _answer(self, connection: Connection) -> None:
        try:
            connection.send(self.run())
        except InputError as error:
            connection.send(InputError(f"{self.contender.label}: {error}"))

    def _peak_memory(self) -> int:
        """Returns the bytes in use on all GPUs or, on CPUs, the sum of the ranks' peak resident sizes."""
        if choose_device(self.config) == "cuda":
            return sum(total - free for free, total in map(torch.cuda.mem_get_info, range(torch.cuda.device_count())))
        peaks = 0
        for process in [psutil.Process(), *psutil.Process().children()]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += int(status.partition("VmHWM:")[2].split()[0]) * 1024
        return peaks
