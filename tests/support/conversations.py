"""Conversations with a marker in every text, and what must hold for them under any chat template."""

import re

from neuron_po import Refused
from tests.support.data import Planned, assistant, calling, system, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "findtree",
            "description": "GIVENtool",
            "parameters": {"type": "object", "properties": {"kind": {"type": "string", "description": "A kind."}}},
        },
    }
]
RESULT = {"role": "tool", "content": "GIVENresult", "name": "findtree", "tool_call_id": "abc123xyz"}
CALL = calling("findtree", {"kind": "SAIDargument"})
HISTORY = [user("GIVENfirst"), assistant("EARLIERanswer"), user("GIVENquestion")]
# Each is a prompt and an answer. GIVEN text is never scored, and SAID text always is.
CONVERSATIONS = {
    "system": ([system("GIVENsystem"), user("GIVENquestion")], [assistant("SAIDanswer")]),
    "history": (HISTORY, [assistant("SAIDanswer")]),
    "several turns": (
        [user("GIVENquestion")],
        [assistant("SAIDone"), user("GIVENmore"), assistant("SAIDtwo"), user("GIVENlast"), assistant("SAIDthree")],
    ),
    "reasoning": ([user("GIVENquestion")], [assistant("<think>SAIDthought</think>SAIDanswer")]),
    "reasoning key": ([user("GIVENquestion")], [assistant("SAIDanswer") | {"reasoning_content": "SAIDthought"}]),
    "tool call": ([user("GIVENquestion")], [CALL]),
    "tool result": ([user("GIVENquestion")], [CALL, RESULT, assistant("SAIDanswer")]),
}
OBJECTIVES = ("sft", "dpo", "kto", "reward")
_MARKER = re.compile(r"(?:GIVEN|SAID|EARLIER)[a-z]+")


def row_of(name, objective):
    prompt, answer = CONVERSATIONS[name]
    row = {"prompt": prompt} | ({"tools": TOOLS} if "tool" in name else {})
    if objective in ("dpo", "reward"):
        return row | {"chosen": answer, "rejected": [assistant("SAIDworse")]}
    return row | {"completion": answer} | ({"label": True} if objective == "kto" else {})


def plain_render(chat, template, name, ask=False, **variables):
    """By transformers alone; None where the template refuses."""
    prompt, answer = CONVERSATIONS[name]
    options = {"chat_template": template, "tools": TOOLS if "tool" in name else None, "add_generation_prompt": ask}
    try:
        return chat.tokenizer.apply_chat_template(
            prompt if ask else prompt + answer, tokenize=False, **options, **variables
        )
    except Exception:
        return None


def keeps_all(chat, template, name):
    """Whether the template itself writes every text but reasoning, in the prompt or in the whole conversation."""
    written = str([plain_render(chat, template, name, ask) for ask in (True, False)])
    given = _MARKER.findall(str(row_of(name, "sft")))
    return all(marker in written for marker in given if marker != "SAIDthought")


def try_conversation(chat, template, name, objective, **variables):
    """The refusal, or None after checking that no text is lost and only the assistant's is scored."""
    row = row_of(name, objective)
    try:
        planned = Planned(chat, [row], objective, template, cache=False, chat_template_kwargs=variables)
    except Refused as refusal:
        if not variables and (switch := re.search(r"chat_template_kwargs: {(\w+): true}", str(refusal))):
            return try_conversation(chat, template, name, objective, **{switch[1]: True})
        return str(refusal)
    ((prompt, *answers),) = planned.texts
    scored = " ".join(re.findall("«(.*?)»", "".join(answers), re.DOTALL))
    for marker in _MARKER.findall(str(row)):
        if marker == "SAIDthought" and any("reasoning_content" in place for place in planned.unused):
            continue
        assert marker in prompt + "".join(answers), f"{marker} is lost"
        assert (marker in scored) == marker.startswith("SAID"), f"{marker} in {answers}"
    asked = plain_render(chat, template, name, ask=True, **variables)
    if asked and "GIVENquestion" in asked and "strftime_now" not in template:
        # The prompt's last token may fuse with the answer's first.
        assert (prompt + answers[0].replace("«", "")).startswith(asked) and len(asked) - len(prompt) < 4
    return None
