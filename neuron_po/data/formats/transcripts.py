"""Conversations that are already written out as text, and prompts that answers share."""

import os
import re
from collections.abc import Iterator

from neuron_po.data.formats.turns import ASSISTANT, SYSTEM, USER, Turn

# For each style, what opens the assistant's turn, and the pattern of any turn's marker with its speaker.
_STYLES = {
    "<|im_start|>assistant\n": r"<\|im_start\|>(\w+)\n",  # ChatML
    "<|start_header_id|>assistant<|end_header_id|>\n\n": r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
    "<|assistant|>\n": r"<\|(system|user|assistant)\|>",  # Zephyr, Phi-3
    "<start_of_turn>model\n": r"<start_of_turn>(\w+)\n",  # Gemma
    "<|start_of_role|>assistant<|end_of_role|>": r"<\|start_of_role\|>(\w+)<\|end_of_role\|>",  # Granite
    "<extra_id_1>Assistant\n": r"<extra_id_[01]>(\w+)\n",  # NeMo
    "[/INST]": r"\[(/?INST)\]",  # Llama 2
    "\n\nAssistant:": r"(?:^|\n\n)(Human|User|System|Assistant):",  # hh-rlhf
}
# People type these too, so they count only in a prompt that ends in the assistant's.
_TYPED_STYLES = {
    "### Assistant:": r"### (Human|User|System|Assistant):",  # Guanaco
    "ASSISTANT:": r"\b(USER|HUMAN|SYSTEM|ASSISTANT):",  # Vicuna
    "\nAssistant:": r"(?:^|\n)(Human|User|System|Assistant):",
}
_PATTERNS = {marker: re.compile(pattern) for marker, pattern in (_STYLES | _TYPED_STYLES).items()}
_ANY_MARKER = re.compile("|".join(_STYLES.values()))
_OPENING = re.compile(r"\s*[<\[#]|.*?^(Human|User|System):", re.DOTALL | re.MULTILINE)
_ROLES = {"human": USER, "inst": USER, "/inst": ASSISTANT, "model": ASSISTANT}
_BOS = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*")
_CLOSERS = (
    *("</s>", "<s>", "<eos>", "<end_of_turn>", "<extra_id_1>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<bos>", "<|begin_of_text|>"),
)
MOST_CLOSERS = 3
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)


def turn_texts(transcript: str, pattern: re.Pattern[str] = _ANY_MARKER) -> Iterator[tuple[str, int, int]]:
    """Each turn's role, and where the text after its marker starts and ends."""
    markers = list(pattern.finditer(transcript))
    ends = [marker.start() for marker in markers[1:]] + [len(transcript)]
    if markers and markers[0].start():
        yield SYSTEM, 0, markers[0].start()
    for marker, end in zip(markers, ends, strict=False):
        role = marker[marker.lastindex or 0].lower()
        yield _ROLES.get(role, role), marker.end(), end


def _style_of(prompt: str) -> re.Pattern[str] | None:
    """A question that quotes a conversation neither ends in the assistant's marker, nor opens as a template does."""
    end, start = prompt.rstrip(), _BOS.sub("", prompt, count=1)
    for marker, pattern in _PATTERNS.items():
        opens = pattern.match(start) and (start[0] in "<[" or prompt.startswith("\n\nHuman:"))
        if opens or (end.endswith(marker.rstrip()) and len(pattern.findall(prompt)) > 1):
            return pattern
    return None


def split_turns(prompt: str, answers: list[str], column: str) -> tuple[list[Turn], list[list[Turn]]]:
    """A transcript's prompt and answers as turns. Words after the prompt's last marker are a prefill."""
    pattern = _style_of(prompt) or _ANY_MARKER
    asked = _turns(prompt, pattern, column)
    is_open = asked[-1].role == ASSISTANT
    replies = []
    for answer in answers:
        if is_open or pattern.match(answer):
            turns = _turns(prompt + answer, pattern, column)[len(asked) - is_open :]
            for turn in turns[:is_open]:
                turn.text = turn.text.removeprefix(asked[-1].text)
            # The marker of a turn that never came only ends the answer.
            replies.append(turns[:-1] if turns[1:] and turns[-1].is_empty else turns)
        else:
            replies.append([Turn(ASSISTANT, answer.strip(), column)])
    return asked[:-1] if is_open and not asked[-1].text else asked, replies


def _turns(transcript: str, pattern: re.Pattern[str], column: str) -> list[Turn]:
    turns: list[Turn] = []
    for role, start, end in turn_texts(transcript, pattern):
        text = _without_closers(transcript[start:end])
        if system := _LLAMA_2_SYSTEM.match(text):
            turns += [Turn(SYSTEM, system[1].strip(), column), Turn(role, system[2].strip(), column)]
        elif turns and turns[-1].role == role:  # Many templates insist that the speakers take turns.
            turns[-1].text = f"{turns[-1].text}\n\n{text}".strip()
        elif text or role != SYSTEM:
            turns.append(Turn(role, text, column))
    return turns


def _without_closers(text: str) -> str:
    for _ in range(MOST_CLOSERS):
        text = text.strip()
        text = next((text.removesuffix(closer) for closer in _CLOSERS if text.endswith(closer)), text)
    return text.strip()


class Transcripts:
    """Knows transcripts by their markers, and leaves them as text."""

    def __init__(self, own_marker: str = "") -> None:
        """`own_marker` opens the assistant's turn under the job's chat template."""
        self.own_marker = own_marker if own_marker.strip() else ""
        self.markers = (*_STYLES, *([own_marker] if self.own_marker else []))

    def is_foreign(self, prompt: str) -> bool:
        """Whether it is to be split into turns for the chat template."""
        return False

    def is_whole(self, answer: str) -> bool:
        """Whether an answer holds the conversation that it ends."""
        return Transcripts.is_rendered(self, answer)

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


class InferredTranscripts(Transcripts):
    """Knows more styles, and tells them from a question that quotes one."""

    def __init__(self, own_marker: str) -> None:
        super().__init__(own_marker)
        self.markers += tuple(_TYPED_STYLES)

    def _is_own(self, prompt: str) -> bool:
        return bool(self.own_marker) and self.own_marker.strip() in prompt and super().is_rendered(prompt)

    def is_rendered(self, text: str) -> bool:
        return self._is_own(text) or _style_of(text) is not None

    def is_foreign(self, prompt: str) -> bool:
        return _style_of(prompt) is not None and not self._is_own(prompt)
