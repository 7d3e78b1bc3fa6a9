"""`export --to`: a folder, a bucket or the Hub."""

import base64
import json
import shutil
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.model.weights.weights import Weights
from tests.runs.helpers import contents, edit_json
from tests.support import hub

REPOSITORY = f"hf://{hub.REPO}"


class Repositories(hub.Handler):
    """Adds what a model's upload needs: creating the repository, its visibility, and deleting files."""

    def do_GET(self):
        siblings = [{"rfilename": name} for name in self.server.files]
        return self.reply({"id": hub.REPO, "private": self.server.private, "siblings": siblings})

    def do_POST(self):
        if "/preupload/" in self.path:
            return super().do_POST()
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            return self._create(*lines)
        for line in lines:
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.REPO}/commit/{hub.COMMIT}", "commitOid": hub.COMMIT})

    def _create(self, request):
        if f"{request['organization']}/{request['name']}" != hub.REPO:
            return self.reply({"error": "Invalid username or password."}, 401)
        if self.server.private is not None:
            return self.reply({"error": "You already created this model repo"}, 409)
        self.server.private = bool(request.get("private")) or request.get("visibility") == "private"
        return self.reply({"url": f"{self.server.url}/{hub.REPO}"})


@pytest.fixture
def hub_server(monkeypatch):
    with hub.serving() as server:
        server.RequestHandlerClass, server.private = Repositories, None
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_a_folder_gets_what_the_run_would_with_the_card_and_the_run_is_untouched(finished):
    before = contents("run")
    assert neuron_po.export("run", to="out") == [Path("out/adapter").absolute(), Path("out/merged").absolute()]
    assert contents("run") == before and Path("out/README.md").is_file()
    assert contents("out/adapter") == contents("run/adapter")
    Path("out/notes.txt").write_text("mine")
    assert neuron_po.export("run", overrides=["packaging=adapter"], to="out") == [Path("out").absolute()]
    assert contents("out") == contents("run/adapter") | {"notes.txt": b"mine"}


def test_a_place_that_holds_a_model_or_a_run_is_refused(finished):
    for source in (finished["model"], "run", "run/adapter"):
        place = shutil.copytree(source, f"copy of {Path(source).name}")
        before = contents(place)
        with pytest.raises(Refused, match="--to: "):
            neuron_po.export("run", overrides=["packaging=adapter"], to=place)
        assert contents(place) == before
    with pytest.raises(Refused, match="neither a folder nor an s3:// URL"):
        neuron_po.export("run", to="gs://bucket/model")
    with pytest.raises(Refused, match="--public: is for"):
        neuron_po.export("run", to="out", public=True)


def test_an_export_is_never_mixed_with_a_users_adapter_or_put_over_a_run_that_lost_its_record(finished, zoo):
    shutil.copytree(zoo.adapter(zoo.model()), "theirs", ignore=shutil.ignore_patterns("README.md"))
    shutil.copytree("run", "lost", ignore=shutil.ignore_patterns("run.json"))
    for place in ("theirs", "lost"):
        before = contents(place)
        with pytest.raises(Refused, match="--to: "):
            neuron_po.export("run", overrides=["packaging=merged_model"], to=place)
        assert contents(place) == before


def test_an_edited_setting_stays_only_while_it_describes_the_weights(finished):
    only_adapter = ["packaging=adapter"]
    neuron_po.export("run/checkpoint-2", overrides=only_adapter, to="out")
    edit_json("out/adapter_config.json", base_model_name_or_path="team/base")
    Path("out/export.json").write_text("{")
    neuron_po.export("run", overrides=only_adapter, to="out")
    before = contents("out")
    assert b"team/base" in before["adapter_config.json"] and json.loads(before["export.json"])["step"] == 4

    other = neuron_po.train(finished, overrides=["output_dir=other", "lora.alpha=64", "train.max_steps=1"])
    for packaging in ("adapter", "merged_model"):
        with pytest.raises(Refused, match=r"adapter_config.json .* has been changed since"):
            neuron_po.export(other, overrides={"packaging": packaging}, to="out")
        assert contents("out") == before


def test_a_lora_on_a_shared_weight_is_not_merged(finished, monkeypatch):
    sharing = Weights.sharing
    monkeypatch.setattr(Weights, "sharing", lambda self, name: sharing(self, name) + ["twin"] * ("q_proj" in name))
    with pytest.raises(Refused, match="shares its weight with twin"):
        neuron_po.export("run")
    assert not Path("run/merged").exists() and neuron_po.export("run", overrides=["packaging=adapter"])


def test_a_bucket_gets_the_export_and_a_later_one_replaces_it(finished, s3):
    only_adapter = ["packaging=adapter"]
    neuron_po.export("run/checkpoint-2", overrides=only_adapter, to=f"{s3.url}/served")
    assert json.loads(s3.read("served/export.json"))["step"] == 2
    shutil.rmtree("home")
    assert neuron_po.export("run", overrides=only_adapter, to=f"{s3.url}/served/") == [f"{s3.url}/served"]
    shipped = {key.removeprefix("served/"): s3.read(key) for key in s3.names() if "/." not in key}
    assert shipped == contents("run/adapter")


@pytest.mark.both_stacks
def test_the_hub_gets_a_private_repository_that_holds_one_model(finished, hub_server):
    assert neuron_po.export("run", to=REPOSITORY) == [REPOSITORY]
    assert hub_server.private and hub_server.files == contents("run/adapter")
    hub_server.files |= {"notes.txt": b"mine", "special_tokens_map.json": b"{}"}
    neuron_po.export("run", overrides=["packaging=merged_model"], to=REPOSITORY)
    assert {"model.safetensors", "README.md", "notes.txt"} <= hub_server.files.keys()
    assert not {"adapter_config.json", "special_tokens_map.json"} & hub_server.files.keys()


def test_the_hub_repository_that_a_run_reads_is_not_replaced(finished, hub_server):
    job = Path("run/job.yaml")
    job.write_text(job.read_text().replace(finished["model"], hub.REPO.title()))
    with pytest.raises(Refused, match="is the run's model"):
        neuron_po.export("run", overrides={"model": finished["model"]}, to=REPOSITORY)
    assert not hub_server.files


def test_the_hub_publishes_only_when_asked(finished, hub_server):
    neuron_po.export("run", to=REPOSITORY, public=True)
    assert hub_server.private is False
    with pytest.raises(Refused, match="exists and is public"):
        neuron_po.export("run", to=REPOSITORY)
    with pytest.raises(Refused, match="is not hf://owner/repo"):
        neuron_po.export("run", to="hf://team")
    with pytest.raises(RunFailed, match=r"hf auth login.*\nThe Hub says: Invalid username"):
        neuron_po.export("run", to="hf://strangers/model")
