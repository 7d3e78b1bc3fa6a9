"""What a conversion did, told on the terminal or as comments in the job."""

import textwrap

from ruamel.yaml.comments import CommentedMap

from neuron_po import console
from neuron_po.job.documents import Document, to_yaml
from neuron_po.job.importers.conversion import Conversion

WIDTH = 120
_TOLD = ("train.batch_size", "train.batch_tokens", "precision")


def tell(conversion: Conversion) -> None:
    name = conversion.tool.name
    for key in _TOLD:
        if key in conversion.remarks and key not in conversion.overrides:
            console.say(f"{name}: {key} is {conversion.remarks[key]}.")
    if conversion.left_out:
        console.say(f"{name}: ignoring what has no meaning here: {', '.join(conversion.left_out)}.")


def as_yaml(job: Document, conversion: Conversion | None) -> str:
    """The job with a comment on each key that was changed, and a list of those that were left out."""
    text = to_yaml(_commented(job, conversion))
    if conversion is None:
        return text

    lines = [f"Converted from the {conversion.tool.name}."]
    if conversion.left_out:
        lines += ["", "Left out:"]
    for reason in dict.fromkeys(conversion.left_out.values()):
        keys = [key for key, its_reason in conversion.left_out.items() if its_reason == reason]
        lines.append(f"- {', '.join(keys)}: {reason}.")
    wrapped = (textwrap.wrap(_one_line(line), WIDTH - 2, subsequent_indent="  ") or [""] for line in lines)
    return "".join(f"# {line}".rstrip() + "\n" for part in wrapped for line in part) + "\n" + text


def _commented(values: Document, conversion: Conversion | None, prefix: str = "") -> CommentedMap:
    mapping = CommentedMap()
    for name, value in values.items():
        key = prefix + name
        comment = _comment(conversion, key) if conversion else ""
        mapping[name] = _commented(value, conversion, f"{key}.") if isinstance(value, dict) and value else value
        if comment:
            mapping.yaml_add_eol_comment(_one_line(comment), name, column=0)
    return mapping


def _comment(conversion: Conversion, key: str) -> str:
    if key in conversion.overrides:
        return "; ".join(filter(None, ("from an override", ", ".join(conversion.origins.get(key, ())))))
    if key not in conversion.origins:
        return ""
    origins, remark = conversion.origins[key], conversion.remarks.get(key)
    if origins == [key.rpartition(".")[2]]:
        return remark or ""
    source = f"from {', '.join(origins)}" if origins else "the tool's default"
    return f"{source}: {remark}" if remark else source


def _one_line(text: str) -> str:
    """A key's name is the user's text, and must not break out of its comment."""
    return console.printable(" ".join(text.split()))
