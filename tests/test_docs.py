import re
import subprocess
import sys
from pathlib import Path

import neuron_po
from tests.support import tiny
from tests.support.processes import ROOT


def snippets(language, model, page="README.md"):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model) for text in found]


def test_the_readmes_python_runs(zoo):
    (snippet,), names = snippets("python", zoo.model()), {}
    exec(snippet, names)
    assert names["result"].steps == 4 and names["result"].adapter.is_dir()


def test_the_python_page_runs(zoo):
    names = {}
    exec("\n".join(snippets("python", zoo.model(), "docs/python.md")), names)
    assert names["metrics"]["grad_norm"] > 0 and Path("adapter/adapter_config.json").is_file()
    assert len(names["scores"]) == 16 and Path("shipped/adapter_config.json").is_file()


def test_the_readmes_job_plans(zoo):
    Path("job.yaml").write_text(*snippets("yaml", zoo.model()))
    tiny.write_rows(Path("pairs.jsonl"), tiny.rows(count=20))
    assert neuron_po.plan("job.yaml")["eval_examples"] > 0


def test_the_job_page_is_made_from_todays_schema():
    page = subprocess.check_output([sys.executable, ROOT / "docs/make_job_page.py"], text=True)
    assert page == (ROOT / "docs/job.md").read_text(), "run `make docs`"


def test_links_lead_to_files():
    pages = [ROOT / "README.md", ROOT / "compile_cache/README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / target for page in pages for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
