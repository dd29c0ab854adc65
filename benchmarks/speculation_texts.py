"""What benchmarks/speculation.py asks."""

_LETTER = (
    "Dear members of the company, rehearsals for the spring production will begin on Monday in the "
    "upper studio. Please bring a pencil, soft shoes and your own copy of the script. The first "
    "week is given to reading and to the opening dance, and costume fittings follow in the second. "
    "Anyone who cannot attend should tell the stage manager by Friday, so that the schedule can be "
    "changed before it is printed. We look forward to seeing you all."
)

_CODE = """def load_cues(path):
    cues = []
    with open(path) as file:
        for line in file:
            number, department, action = line.strip().split(",")
            if department not in ("lights", "sound", "flies"):
                raise ValueError(f"Unknown department: {department}")
            cues.append({"number": int(number), "department": department, "action": action})
    return sorted(cues, key=lambda cue: cue["number"])"""

_NOTICE = (
    "The theatre opened in 1911 and was rebuilt after a fire. Tickets may be exchanged up to two "
    "days before the performance, provided that they were bought from the box office and have not "
    "been collected. Latecomers are seated at the first suitable break, which may be the interval, "
    "and no refund is given for any part of the performance that is missed. The bar closes at ten."
)

_REPEATING = [
    f"Change Monday to Tuesday in this letter, and give the whole letter back.\n\n{_LETTER}",
    f"Rename the function to read_cues, and give the whole code.\n\n```python\n{_CODE}\n```",
    f"{_NOTICE}\n\nCopy out, word for word, the sentences about tickets and latecomers.",
]

_TOPICS = (
    "why the sky is blue",
    "how bread rises",
    "what a stage manager does",
    "how to train for a long walk",
    "the life of a honeybee",
    "why ships float",
    "how a library is organised",
    "what makes a good apology",
)
_FORMS = "Explain {}.", "Write a short story about {}.", "Tell a child {}.", "Write an essay on {}."
_OPEN = [_FORMS[(n + n // 8) % 4].format(_TOPICS[n % 8]) for n in range(32)]

TEXTS = {
    "repeating": (_REPEATING, 128, False),
    "open": (_OPEN[:3], 64, False),
    "busy": (_OPEN[:4], 64, True),
    "load": (_OPEN, 32, True),
}
"""By name: the questions, the most new tokens for each, and whether they arrive together."""
