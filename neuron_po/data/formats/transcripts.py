"""Conversations that are already written out as text, and prompts that answers share."""

import os
import re
from collections.abc import Iterator

# What opens the assistant's turn in hh-rlhf, ChatML, Llama 3 and 2, Zephyr and Phi-3, Gemma, Granite and NeMo.
_ASSISTANT_MARKERS = (
    "\n\nAssistant:",
    "<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "[/INST]",
    "<|assistant|>\n",
    "<start_of_turn>model\n",
    "<|start_of_role|>assistant<|end_of_role|>",
    "<extra_id_1>Assistant\n",
)
_OPENING = re.compile(r"\s*[<\[#]|.*?^(Human|User|System):", re.DOTALL | re.MULTILINE)
_TURN = re.compile(
    r"(?:^|\n\n)(Human|User|System|Assistant):|<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|<\|(system|user|assistant)\|>|<start_of_turn>(\w+)\n|<\|start_of_role\|>(\w+)<\|end_of_role\|>"
    r"|<extra_id_[01]>(\w+)\n|\[(/?INST)\]"
)
_ROLES = {"human": "user", "inst": "user", "/inst": "assistant", "model": "assistant"}


def turn_texts(transcript: str) -> Iterator[tuple[str, int, int]]:
    """Each turn's role, and where the text after its marker starts and ends."""
    markers = list(_TURN.finditer(transcript))
    ends = [marker.start() for marker in markers[1:]] + [len(transcript)]
    if markers and markers[0].start():
        yield "system", 0, markers[0].start()
    for marker, end in zip(markers, ends, strict=False):
        role = marker[marker.lastindex or 0].lower()
        yield _ROLES.get(role, role), marker.end(), end


class Transcripts:
    def __init__(self, own_marker: str = "") -> None:
        self.markers = (*_ASSISTANT_MARKERS, *([own_marker] if own_marker.strip() else []))

    def is_rendered(self, text: str) -> bool:
        """A question that merely quotes a marker is no transcript."""
        if not any(marker in text for marker in self.markers):
            return False
        return bool(_OPENING.match(text)) or text.rstrip().endswith(tuple(map(str.strip, self.markers)))

    def split(self, texts: list[str]) -> tuple[str, list[str]]:
        """The prompt ends after the last assistant marker that all share, else at their last shared word boundary."""
        shared = os.path.commonprefix(texts)
        ends = [shared.rfind(marker) + len(marker) for marker in self.markers if marker in shared]
        end = max(ends) if ends else len(shared)
        if not ends and not all(text[end : end + 1].isspace() or len(text) == end for text in texts):
            # The space goes with the answer, as tokenizers put it with the word that follows.
            last_word = re.match(r"\S*\s*", shared[::-1])
            end -= last_word.end() if last_word else 0
        return shared[:end], [text[end:] for text in texts]
