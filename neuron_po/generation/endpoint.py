"""Answers from an OpenAI-compatible server, such as vLLM.

The prompt goes to /completions already rendered, so the run's template is used and the server's is not.
"""

import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from neuron_po import console
from neuron_po.data.prompts import Prompt
from neuron_po.errors import Refused, RunFailed, first_line
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.open import Model
from neuron_po.learner.sampling import Completion, most_new_tokens, seed_of

# Answers wait in memory behind a slow record, so that the file keeps the input's order.
RECORDS_AHEAD_FOR_EACH_REQUEST = 4
FINISH_REASONS = ("stop", "length")
_GO_ON = "The records so far are kept, and the same command goes on from there."


class Endpoint:
    def __init__(self, url: str, model: str | None, concurrency: int, retries: int, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise Refused("--endpoint: needs the openai client. Run: pip install '.[endpoint]' in a clone") from None
        if not url.startswith(("http://", "https://")):
            raise Refused(f"--endpoint: needs a URL such as http://localhost:8000/v1 (got {url}).")
        if not 0 < timeout < math.inf:
            raise Refused(f"--timeout: needs a number of seconds above 0 (got {timeout!r}).")
        url = url.rstrip("/")
        self.url = f"{url}/v1" if url.count("/") == 2 else url
        self.openai, self.concurrency, self.retries = openai, concurrency, retries
        # The client itself retries a 429, a 5xx and a lost connection, and waits as long as the server asks.
        key = os.environ.get("OPENAI_API_KEY") or "none"
        http_client = openai.DefaultHttpxClient(event_hooks={"request": [_say_if_repeated]})
        self.client = openai.OpenAI(
            base_url=self.url, api_key=key, max_retries=retries, timeout=timeout, http_client=http_client
        )
        served = self._served(required=model is None)
        if model is None and len(served) != 1:
            raise Refused(f"--endpoint-model: {self.url} serves {', '.join(served) or 'nothing'}. Name the one to use.")
        self.model = model or next(iter(served))
        self.length = served.get(self.model) or min(filter(None, served.values()), default=None)
        """The most tokens in a prompt and its answer. vLLM lists it for a base model, and not for its adapters."""

    def _served(self, required: bool) -> dict[str, int | None]:
        try:
            return {model.id: getattr(model, "max_model_len", None) for model in self.client.models.list()}
        except self.openai.APIConnectionError as error:
            raise RunFailed(f"--endpoint: {self.url} cannot be reached ({first_line(error)}).") from None
        except (self.openai.APIError, ValueError, AttributeError, TypeError) as error:
            if not required:
                return {}
            raise Refused(
                f"--endpoint: {self.url} does not list its models ({first_line(error)}). Check the URL and "
                "OPENAI_API_KEY, or name the model with --endpoint-model."
            ) from None

    def write(
        self, model: Model, prompts: Iterable[Prompt], rollout: Rollout, seed: int
    ) -> Iterator[tuple[Prompt, list[Completion]]]:
        """In order. With `dataset.on_error=skip`, a prompt that the server refuses gets no answers."""
        skips = model.job.dataset.on_error == "skip"
        waiting: deque[tuple[Prompt, AsyncResult[list[Completion]]]] = deque()
        most_waiting = RECORDS_AHEAD_FOR_EACH_REQUEST * self.concurrency
        # Unlike an executor's, these threads do not hold an interrupted process until their requests end.
        with self.client, ThreadPool(self.concurrency) as pool:
            for asked in prompts:
                arguments = asked, self._request(model, asked, rollout), rollout.n, seed, skips
                waiting.append((asked, pool.apply_async(self._answers, arguments)))
                while waiting:
                    prompt, result = waiting[0]
                    if not result.ready() and len(waiting) < most_waiting:
                        break
                    waiting.popleft()
                    yield prompt, result.get()
            yield from ((prompt, result.get()) for prompt, result in waiting)

    def _answers(self, prompt: Prompt, request: dict[str, Any], count: int, seed: int, skips: bool) -> list[Completion]:
        answers: list[Completion] = []
        row, empty_replies = prompt.row, 0
        # Some servers give one answer whatever `n` says, and some give up on an answer half-way.
        while request["max_tokens"] and len(answers) < count:
            try:
                found = self._ask(
                    prompt, request | {"n": count - len(answers), "seed": seed_of(seed, row, len(answers))}
                )
            except self.openai.BadRequestError as error:
                if skips:
                    return []
                hint = "dataset.on_error=skip leaves such records without answers."
                raise RunFailed(f"{self.url} refused record {row}: {first_line(error)}. {hint} {_GO_ON}") from None
            except self.openai.APIError as error:
                raise RunFailed(f"{self.url} failed on record {row}: {first_line(error)}. {_GO_ON}") from None
            empty_replies += not found
            if empty_replies > self.retries:
                raise RunFailed(f"{self.url} gave no whole answer to record {row}. {_GO_ON}")
            answers += found
        return answers[:count]

    def _request(self, model: Model, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        renderer = model.renderer
        most_tokens = most_new_tokens(prompt.ids, model.model_spec, rollout.max_new_tokens)
        (text_alone,) = renderer.encode([prompt.text])
        return {
            "model": self.model,
            "prompt": prompt.text,
            "max_tokens": max(min(most_tokens, (self.length or math.inf) - len(prompt.ids)), 0),
            "temperature": rollout.temperature,
            "top_p": rollout.top_p,
            **({"stop": stops} if (stops := [*rollout.stop, *renderer.stop_strings]) else {}),
            # vLLM's own fields. The last three undo what it would take from the model's generation_config.json.
            "extra_body": {
                "stop_token_ids": renderer.stop_ids,
                "add_special_tokens": len(text_alone.ids) < len(prompt.ids),
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
                "top_k": -1,
                "min_p": 0,
                "repetition_penalty": 1,
            },
        }

    def _ask(self, prompt: Prompt, request: dict[str, Any]) -> list[Completion]:
        reply = self.client.completions.with_raw_response.create(**request)
        try:
            body = json.loads(reply.content)
            choices = [Completion(choice["text"], choice["finish_reason"]) for choice in body["choices"]]
            counted = (body.get("usage") or {}).get("prompt_tokens")
        except (ValueError, KeyError, TypeError):
            return []
        if counted and counted != len(prompt.ids):
            raise RunFailed(
                f"{self.url} reads record {prompt.row} as {counted} tokens, and training as {len(prompt.ids)}, so it "
                "answers another prompt. Serve the run's export with its own tokenizer."
            )
        return [one for one in choices if isinstance(one.text, str) and one.finish_reason in FINISH_REASONS]


def _say_if_repeated(request: Any) -> None:
    """The client numbers its tries in a header."""
    if tries := int(request.headers.get("x-stainless-retry-count", 0)):
        console.say(f"The server gave no answer, or an error. Trying again ({tries}).")
