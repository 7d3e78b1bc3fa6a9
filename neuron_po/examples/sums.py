"""The reward of demo-grpo."""

import re


def ends_with_total(completions: list[str], total: list[int], **_: object) -> list[float]:
    """1 if the last number in an answer is the right one."""
    return [
        float(re.findall(r"\d+", text)[-1:] == [str(right)]) for text, right in zip(completions, total, strict=True)
    ]
