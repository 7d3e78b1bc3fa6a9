"""What goes into an export's files."""

import html
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.exporting.merging import round_stochastically
from neuron_po.files import files_under
from tests.support.exports import change_tensors, copy_of


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_takes_a_neighbour(dtype):
    step = torch.finfo(dtype).eps
    values = torch.tensor([1 + step / 10, -1 - 0.7 * step, 0.0, 0.5]).expand(40_000, 4)
    rounded = round_stochastically(values, 0, dtype).double()
    assert [column.unique().tolist() for column in rounded.T] == [[1, 1 + step], [-1 - step, -1], [0], [0.5]]
    torch.testing.assert_close(rounded.mean(0), values[0].double(), atol=step / 100, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_run_is_merged_in_the_checkpoints_dtype_and_keeps_its_update(job, zoo, dtype):
    weights = copy_of(zoo.model()) / "model.safetensors"
    change_tensors(weights, lambda tensors: {name: one.to(getattr(torch, dtype)) for name, one in tensors.items()})
    rate = 2e-5 if dtype == "bfloat16" else 4e-6
    neuron_po.train(job(model="model", packaging="merged_model", train__max_steps=2, train__learning_rate=rate * 10))
    neuron_po.export("run", overrides=["precision=float32", "packaging=merged_model"], to="wide")
    base, merged, wide = map(load_file, (weights, "run/merged/model.safetensors", "wide/model.safetensors"))
    assert json.loads(Path("run/merged/config.json").read_text())["dtype"] == dtype
    assert {str(one.dtype) for one in merged.values()} == {f"torch.{dtype}"}
    update, kept = (torch.cat([(one[name].float() - base[name]).flatten() for name in base]) for one in (wide, merged))
    assert float(kept @ update / (update @ update)) == pytest.approx(1, abs=0.1)


def test_weights_that_are_replaced_in_mid_run_are_never_merged(job, zoo):
    weights = copy_of(zoo.model()) / "model.safetensors"
    made = job(model="model", packaging="merged_model", train__max_steps=1)

    def replace_weights(_):
        save_file(load_file(Path(zoo.model(seed=2), "model.safetensors")), weights)

    with pytest.raises(RunFailed, match="not those that the run trained on"):
        neuron_po.train(made, on_log=replace_weights)
    assert not Path("run/merged").exists()
    shutil.copyfile(Path(zoo.model(), "model.safetensors"), weights)
    assert neuron_po.train(made, on_log=pytest.fail).merged


def test_an_export_has_ordinary_modes_and_no_local_path(finished, tmp_path):
    before = os.umask(0o027)
    try:
        neuron_po.export("run", to="out")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in files_under(Path("out")) if path.name[0] != "."} == {0o640}
    assert not [path for path in files_under(Path("out")) if str(tmp_path.parent).encode() in path.read_bytes()]


def test_an_adapter_names_a_base_on_s3_by_its_url_and_the_card_shows_a_variable_as_text(job, zoo, s3):
    url, name = s3.upload(zoo.model(), "base"), "<img src=x>\n# [a](b) _c_ d_e"
    neuron_po.train(job(model=url, train__max_steps=1, dataset__chat_template_kwargs={name: 1}, shape=[1, 128]))
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == url
    (line,) = [line for line in Path("run/README.md").read_text().splitlines() if "the template's" in line]
    assert not set("<>[]()") & set(line) and "_c" not in line and "d_e" in line
    assert html.unescape(line).count(name) == 1


def test_a_run_with_no_copy_of_its_tokenizer_takes_the_models_only_while_that_is_unchanged(job, zoo):
    model = copy_of(zoo.model())
    neuron_po.train(job(model="model", train__max_steps=1))
    shutil.rmtree("run/start_tokenizer"), shutil.rmtree("run/adapter")
    assert neuron_po.export("run", to="out")
    (model / "chat_template.jinja").write_text("other")
    with pytest.raises(Refused, match="start_tokenizer is gone"):
        neuron_po.export("run", to="out")
