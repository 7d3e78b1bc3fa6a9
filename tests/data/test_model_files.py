"""What a model's folder says about its tokens, on both versions of transformers."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from neuron_po import Refused
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.tokenize.renderer import load_renderer
from neuron_po.data.tokenize.tokenizer_files import write_tokenizer
from neuron_po.job import Job
from tests.support import tiny
from tests.support.data import assistant, user

pytestmark = pytest.mark.both_stacks
CHAT = [{"messages": [user("why"), assistant("yes")]}]


def edit(path, **settings):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture
def folder(zoo, tmp_path):
    zoo.tokenizer("bpe").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def opened(folder, type="sft", **dataset):
    job = Job(type=type, model=str(folder), dataset=dataset)
    return job, load_renderer(job, str(folder), "2025-01-01")


def first_example(job, renderer, records=CHAT):
    example = load_examples(job, renderer, LengthLimits.of(job, 64), records)[0]
    return [*example.prompt, *example.answers[0]]


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "UnknownTokenizer"])
def test_tokens_are_those_of_tokenizer_json_whatever_class_the_folder_names_and_so_in_an_export(folder, kind):
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [pre_tokenizers.Split("a", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    published.pre_tokenizer = pre_tokenizers.Sequence(steps)
    published.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class=kind, add_prefix_space=True, add_bos_token=True)
    text = "the cat sat\n\n1.<|im_end|> rain"
    _, renderer = opened(folder)
    write_tokenizer(renderer.tokenizer, 0, Path("export"))
    found = [renderer.encode([text])[0].ids, AutoTokenizer.from_pretrained("export")(text).input_ids]
    found.append(Tokenizer.from_file("export/tokenizer.json").encode(text).ids)
    assert found == [published.encode(text).ids] * 3 and renderer.bos == []


def test_stored_tokens_do_not_survive_a_change_to_tokenizer_config(folder):
    before = first_example(*opened(folder))
    edit(folder / "tokenizer_config.json", split_special_tokens=True)
    text = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT[0]["messages"], tokenize=False)
    assert before != first_example(*opened(folder)) == AutoTokenizer.from_pretrained(folder)(text).input_ids


def test_a_template_in_chat_template_json_is_the_models_own(folder):
    expected = first_example(*opened(folder))
    (folder / "chat_template.jinja").unlink()
    edit(folder / "chat_template.json", chat_template=tiny.CHATML)
    named = shutil.copy(folder / "chat_template.json", "mine.json")
    assert first_example(*opened(folder)) == first_example(*opened(folder, chat_template=named)) == expected
    with pytest.raises(Refused, match="has no `chat_template`"):
        opened(folder, chat_template=str(folder / "tokenizer.json"))


def test_answers_stop_where_the_generation_settings_say(folder):
    edit(folder / "config.json", eos_token_id=7)
    assert opened(folder)[1].stop_ids == [2, 7]
    edit(folder / "generation_config.json", eos_token_id=[9, 10**6], stop_strings="User:")
    _, renderer = opened(folder)
    assert (renderer.stop_ids, renderer.stop_strings) == ([2, 9], ["User:"])
    edit(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(Refused, match=r"generation_config\.json"):
        opened(folder)


@pytest.mark.parametrize(
    ("turn", "ids", "strings"),
    [
        ("<|im_start|>{{ m.content }}", [1, 2], []),
        (
            "{{ m.content }}{{ (m.tool_calls | tojson) + '<|endoftext|>' if m.tool_calls else '<|im_end|>' }}",
            [2, 0],
            [],
        ),
        ("{{ m.content }}{{ '<|im_end|>' if loop.last else '<|endoftext|>' }}", [2], []),
        ("{{ m.content }}<done>", [2], ["<done>"]),
    ],
    ids=["at the next speaker", "apart after a call", "not at an earlier turn's end", "at a marker that is no token"],
)
def test_answers_stop_where_the_template_does(folder, turn, ids, strings):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    _, renderer = opened(folder)
    assert (renderer.stop_ids, renderer.stop_strings) == (ids, strings)


@pytest.mark.parametrize(
    ("architecture", "pad", "ends_in_eos"),
    [
        ("SequenceClassification", 0, True),
        ("SequenceClassification", None, True),
        ("SequenceClassification", 2, False),
        ("CausalLM", 0, False),
    ],
)
def test_a_classifiers_own_pad_id_decides_where_its_reward_is_read(folder, architecture, pad, ends_in_eos):
    (folder / "chat_template.jinja").write_text(tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    job, renderer = opened(folder, "reward")
    config = AutoConfig.for_model("llama", architectures=[f"LlamaFor{architecture}"], pad_token_id=pad)
    assert (first_example(job, renderer.for_model(job, config), tiny.rows())[-1] == 2) == ends_in_eos


def test_a_job_can_name_another_eos(folder):
    job, renderer = opened(folder, chat_template="none", special_tokens={"eos_token": "<|endoftext|>"})
    assert first_example(job, renderer, tiny.rows("sft"))[-1] == 0
    with pytest.raises(Refused, match="not in the vocabulary"):
        opened(folder, special_tokens={"eos_token": "<none>"})
