"""Put an export in a model repository of the Hugging Face Hub, in one commit."""

import os
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from huggingface_hub.errors import HfHubHTTPError

from neuron_po.errors import Refused, RunFailed, hub_problem
from neuron_po.files import files_under
from neuron_po.job import Job
from neuron_po.runs.exports import MODEL_FILE
from neuron_po.runs.inputs import models_of

SCHEME = "hf://"
_FORBIDDEN, _ALREADY_THERE = 403, 409
# What an earlier export may have left, and a loader would prefer to the new files or mix with them.
_LOADED = re.compile(
    rf"((adapter|merged)/)?({MODEL_FILE.pattern}"
    r"|(export|base_config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja)"
)


def require_no_input(url: str, *jobs: Job) -> None:
    """The Hub takes a name in any case."""
    name = _repository_id(url).lower()
    for job in jobs:
        if keys := [key for key, source in models_of(job).items() if source.lower() == name]:
            raise Refused(f"--to: {url} is the run's {keys[0]}, which would be replaced. Choose another name.")


def _repository_id(url: str) -> str:
    return url.removeprefix(SCHEME).strip("/")


def _reason(error: Exception) -> str:
    """The Hub's own words, such as a full quota, come after the first line of its error."""
    said = getattr(error, "server_message", None)
    return hub_problem(error) + (f"\nThe Hub says: {said}" if said else "")


class Repository:
    def __init__(self, url: str, public: bool) -> None:
        """Creates it if need be, so that a wrong name or token shows before a model is merged."""
        self.url, self.id = url, _repository_id(url)
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", self.id):
            raise Refused(f"--to: {url} is not hf://owner/repo.")
        self.api = HfApi(os.environ.get("HF_ENDPOINT"))
        try:
            existing = self._create(public)
        except Exception as error:  # the Hub's HTTP client differs between versions
            raise RunFailed(f"--to: {url} cannot be created: {_reason(error)}") from None
        if existing and not existing.private and not public:
            raise Refused(f"--to: {url} exists and is public. Add --public to publish there, or choose another name.")
        if existing and existing.private and public:
            raise Refused(f"--public: {url} exists and is private. Remove the flag, or make it public on the Hub.")
        self.files = [file.rfilename for file in existing.siblings or ()] if existing else []

    def _create(self, public: bool) -> ModelInfo | None:
        """Return what is known of the repository if it was there before."""
        try:
            self.api.create_repo(self.id, private=not public)
        except HfHubHTTPError as error:
            # A token that may write to one repository may not be allowed to create any.
            if error.response is None or error.response.status_code not in (_ALREADY_THERE, _FORBIDDEN):
                raise
            return self.api.model_info(self.id)
        return None

    def commit(self, folder: Path, message: str) -> None:
        new = {path.relative_to(folder).as_posix(): path for path in files_under(folder)}
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        operations += [CommitOperationAdd(name, path) for name, path in new.items()]
        operations += [
            CommitOperationDelete(name) for name in self.files if _LOADED.fullmatch(name) and name not in new
        ]
        try:
            self.api.create_commit(self.id, operations, commit_message=message)
        except Exception as error:  # the Hub's HTTP client differs between versions
            raise RunFailed(f"--to: the upload to {self.url} failed: {_reason(error)}") from None
