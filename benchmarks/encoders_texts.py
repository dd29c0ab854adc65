"""English prose that comes with every Python: the help topics of `pydoc`."""

import random
import re
from pydoc_data.topics import topics


def passages(count: int) -> list[str]:
    return random.Random(1).sample(_paragraphs(), count)


def queries(count: int) -> list[str]:
    sentences = {found for text in _paragraphs() for found in re.split(r"(?<=[.?]) ", text)}
    return random.Random(1).sample(sorted(s for s in sentences if 16 <= len(s) <= 100), count)


def _paragraphs() -> list[str]:
    """Code and grammar rules do not end in a full stop."""
    blocks = re.split(r"\n\s*\n", "\n\n".join(topics.values()))
    joined = {" ".join(block.split()) for block in blocks}
    return sorted(text for text in joined if len(text) > 40 and text.endswith("."))
