"""The reward of demo-grpo."""

MOST_WORDS = 15


def is_brief(completions: list[str], topic: list[str], **_: object) -> list[float]:
    """Half a point for naming the topic, and half for ending a sentence within MOST_WORDS words."""
    scores = []
    for text, word in zip(completions, topic, strict=True):
        words = len(text.split())
        brevity = min(MOST_WORDS / max(words, 1), 1) * text.rstrip().endswith(".")
        scores.append((word in text.lower()) / 2 + brevity / 2)
    return scores
