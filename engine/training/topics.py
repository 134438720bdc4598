"""Opening words from which a chat model invents its own training questions. An empty opening allows any question."""

from spd.engine.requests.prompts import RequestMaker, Style

MARKER = "\x00"  # stands for the user's words, to find what a chat template puts before them
OPENINGS = (
    *[""] * 8,
    # writing and conversation
    "Write a",
    "Write a short story",
    "Draft an email",
    "Imagine",
    "Pretend you are",
    "Rewrite this text:",
    "Summarize the following passage:",
    "Give me a list of",
    # knowledge and reasoning
    "Explain",
    "Describe",
    "What are",
    "How does",
    "Why",
    "Compare",
    # arithmetic
    "A shop sells",
    "A farmer has",
    "There are",
    "Maria bought",
    "Tom earns $",
    "Each week,",
    "A train travels",
    "If",
    "Solve",
    "Find the",
    # programs
    "Write a Python function",
    "Write a Python function that takes a list of",
    "Write a function that, given a string,",
    "Implement this function:\n\ndef",
    "Finish this function:\n\n```python\ndef",
    "Fill in the body.\n\nfrom typing import List\n\ndef",
    "Fix the bug in this code:\n\n```",
    "Write a program",
)


def question_start(maker: RequestMaker, opening: str, style: Style) -> list[int]:
    """Returns the tokens of a chat that ends inside the user's turn, after `opening`, for the model to continue."""
    assert maker.tokenizer
    return maker.tokenizer.encode(maker.render(MARKER, style).partition(MARKER)[0] + opening, templated=True)
