"""What a chat model invents its own training questions from: an opening that it continues, and a frame around that."""

import random
import re
from typing import NamedTuple

from spd.engine.requests.prompts import RequestMaker, Style

MARKER = "\x00"  # stands for the user's words, to find what a chat template puts before them
# In an opening, this stands for a random word of the model's vocabulary. Left to itself, a model asks about few things.
WORD = "<word>"
OPENINGS = (
    *[""] * 4,  # An empty opening allows any question.
    # writing and conversation
    "Write a",
    "Write a short story about<word>",
    "Write a poem about<word>",
    "Write a long, detailed article on<word>",
    "Draft an email",
    "Draft a letter about<word>",
    "Imagine",
    "Pretend you are",
    "You are an expert on<word>",
    "I need advice about<word>",
    "Give me a list of",
    "Make a plan for<word>",
    # knowledge and reasoning
    "Explain<word>",
    "Describe<word>",
    "Discuss the role of<word>",
    "What is<word>",
    "What are",
    "How does<word>",
    "How can I",
    "Why",
    "Compare<word>",
    "Here is a puzzle.",
    # short questions
    "Who",
    "When did",
    "Where is",
    "Which<word>",
    # arithmetic
    "A shop sells",
    "A farmer has",
    "There are",
    "Maria bought",
    "Tom earns $",
    "Each week,",
    "A train travels",
    "A school has 24",
    "Ben has twice as many",
    "If",
    "Solve",
    "Find the",
    # programs
    "Write a Python function",
    "Write a Python function that takes a list of",
    "Write a function that, given a string,",
    "Write a function to<word>",
    "Implement this function:\n\ndef",
    "Finish this function:\n\n```python\ndef",
    "Fill in the body.\n\nfrom typing import List\n\ndef",
    "Fix the bug in this code:\n\n```",
    "Write a program",
)
# A passage is written outside the chat, and then given to the model in a frame.
PASSAGE_OPENINGS = ("The<word>", "A recent study of<word>", "In 1984, the<word>", "Last week, I<word>", "Many<word>")
PASSAGE_FRAMES = (
    "Summarize the following passage:\n\n{}",
    "{}\n\nGive a short summary of this text.",
    "Rewrite this text so that it is easier to read:\n\n{}",
    "Read the text, and list its main facts.\n\n{}",
    "Context: {}\n\nUsing only the context, say what it is about, and why that matters.",
    "Extract the names, places and numbers from this text, as JSON:\n\n{}",
)
SENTENCE_FRAMES = ("Translate into French: {}", "Translate this to German:\n\n{}", "Say this in Spanish: {}")


class Topic(NamedTuple):
    opening: str
    most_tokens: int  # How far the model may continue the opening.
    frame: str | None = None  # If this is set, the opening starts a plain text, and not a user's turn.

    def question(self, continuation: str) -> str:
        return (self.frame or "{}").format(self.opening + continuation) or "Hello"


def random_topic(choose: random.Random, maker: RequestMaker) -> Topic:
    questions = [Topic(opening, 112) for opening in OPENINGS]
    passages = [Topic(choose.choice(PASSAGE_OPENINGS), 176, frame) for frame in PASSAGE_FRAMES]
    sentences = [Topic(choose.choice(PASSAGE_OPENINGS), 32, frame) for frame in SENTENCE_FRAMES]
    topic = choose.choice(questions + passages + sentences)
    return topic._replace(opening=with_words(topic.opening, choose, maker))


def with_words(text: str, choose: random.Random, maker: RequestMaker) -> str:
    """Replaces each WORD by a word with its leading space, or the start of one. A small vocabulary may give none."""

    def word(_: object) -> str:
        assert maker.tokenizer
        # The lower ids are the commoner tokens.
        pieces = (maker.tokenizer.decode([choose.randrange(min(maker.vocab_size, 20_000))]) for _ in range(32))
        return next((piece for piece in pieces if len(piece) > 5 and piece[0] == " " and piece[1:].isalpha()), "")

    return re.sub(WORD, word, text)


def topic_start(maker: RequestMaker, topic: Topic, style: Style) -> list[int]:
    """Returns the tokens for the model to continue. For a question, they are a chat that ends in the user's turn."""
    assert maker.tokenizer
    before = "" if topic.frame else maker.render(MARKER, style).partition(MARKER)[0]
    return maker.tokenizer.encode(before + topic.opening, templated=not topic.frame)
