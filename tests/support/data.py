"""The examples that a job would train on."""

from dataclasses import replace

import neuron_po
from neuron_po.data import checks
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.tokenize.renderer import load_renderer
from neuron_po.job import Job
from neuron_po.planning.setup import prepare
from tests.support import tiny


def examples_of(job, data=None):
    return prepare(neuron_po.load_job(job)).load_examples(data)


def ids_of(job, data=None):
    """For each kept example: its prompt, its answers and its value."""
    examples = examples_of(job, data)
    return [
        (examples[n].prompt.tolist(), [answer.tolist() for answer in examples[n].answers], examples.values[n])
        for n in examples.train
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def byte_level_chat(folder):
    """A tokenizer of its own, since `Planned` swaps the template."""
    tiny.make_tokenizer("bpe").save_pretrained(folder)
    return load_renderer(Job(type="sft", model="unused"), str(folder), "2025-01-01")


class Planned:
    """What the data side of `plan` gives, with no model. `template` is a Jinja text; keywords are under `dataset`.

    Examples are cut to `row`, if it is given.
    """

    def __init__(
        self,
        chat,
        rows,
        type="dpo",
        template=None,
        row=None,
        kind="trees",
        loss=None,
        positions=None,
        cache=True,
        **dataset,
    ):
        dataset, row = ({"cut_to_row": True} if row else {}) | dataset, row or 2048
        self.job = Job(type=type, model="unused", dataset=dataset, loss=loss, shape=(1, row))
        chat.tokenizer.chat_template = template or tiny.CHATML
        variables = self.job.dataset.chat_template_kwargs
        choice = self.job.dataset.chat_template
        wraps = choice != "none" and not (choice == "auto" and self.job.dataset.literal)
        self.renderer = replace(
            chat,
            name=None if choice == "none" else chat.name,
            wraps_text=wraps,
            variables=variables,
            for_encoder=kind == "encoder",
        )
        limits = LengthLimits.of(self.job, row, positions, kind)
        self.examples = load_examples(self.job, self.renderer, limits, rows, cache=cache)
        self.examples.require_some()
        self.summary = checks.summary(self.examples)
        self.unused = self.summary["unused"]
        self.warnings = " ".join(checks.warnings(self.examples, can_chain_rows=True))

    @property
    def texts(self):
        """For each example, its prompt and each answer, with scored text between « and »."""
        shown = (checks.show(self.examples, number, self.renderer.tokenizer) for number in self.examples.train)
        return [(one["prompt"]["text"], *map(marked, one["answers"])) for one in shown]


def marked(answer):
    return "".join(f"«{part['text']}»" if part["scored"] else part["text"] for part in answer["parts"])


def system(text):
    return {"role": "system", "content": text}


def calling(name="find", arguments=None, **more):
    function = {"name": name, "arguments": arguments or {"kind": "oak"}}
    return assistant("") | {"tool_calls": [{"id": "abc123xyz", "type": "function", "function": function}]} | more
