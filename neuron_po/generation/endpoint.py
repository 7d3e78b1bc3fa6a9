"""Answers from an OpenAI-compatible server, such as vLLM.

The prompt goes to /completions already rendered, so the run's template is used and the server's is not.
"""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool

from neuron_po import console
from neuron_po.data.prompts import Prompt
from neuron_po.errors import Refused, RunFailed, first_line
from neuron_po.generation.sampling import Completion, Sampling

# Answers wait in memory behind a slow row, so that the file keeps the input's order.
ROWS_AHEAD_FOR_EACH_REQUEST = 4
FINISH_REASONS = ("stop", "length")
_GO_ON = "The rows so far are kept, and the same command goes on from there."


@dataclass
class Question:
    prompt: Prompt
    count: int
    """How many answers are wanted."""
    most_tokens: int
    sampling: Sampling
    stop_ids: list[int]
    adds_special_tokens: bool
    """Whether its text lacks tokens that the tokenizer adds, such as the BOS before plain text."""


class Endpoint:
    def __init__(self, url: str, model: str | None, concurrency: int, retries: int) -> None:
        try:
            import openai
        except ImportError:
            raise Refused("--endpoint: needs the openai client. Run: pip install 'neuron-po[endpoint]'") from None
        if not url.startswith(("http://", "https://")):
            raise Refused(f"--endpoint: needs a URL such as http://localhost:8000/v1 (got {url}).")
        url = url.rstrip("/")
        self.url = f"{url}/v1" if url.count("/") == 2 else url
        self.openai, self.concurrency, self.retries = openai, concurrency, retries
        # The client itself retries a 429, a 5xx and a lost connection, and waits as long as the server asks.
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self.client = openai.OpenAI(base_url=self.url, api_key=key, max_retries=retries)
        self.model = model or self._only_model()
        self._has_warned = False

    def _only_model(self) -> str:
        try:
            served = [model.id for model in self.client.models.list()]
        except self.openai.APIConnectionError as error:
            raise RunFailed(f"--endpoint: {self.url} cannot be reached ({first_line(error)}).") from None
        except (self.openai.APIError, ValueError, AttributeError, TypeError) as error:
            raise Refused(
                f"--endpoint: {self.url} does not list its models ({first_line(error)}). Check the URL and "
                "OPENAI_API_KEY, or name the model with --endpoint-model."
            ) from None
        if len(served) != 1:
            raise Refused(f"--endpoint-model: {self.url} serves {', '.join(served) or 'nothing'}. Name the one to use.")
        return served[0]

    def write(self, questions: Iterable[Question], skips: bool) -> Iterator[tuple[Prompt, list[Completion]]]:
        """In order. `skips`: a prompt that the server refuses gets no answers."""
        waiting: deque[tuple[Prompt, AsyncResult[list[Completion]]]] = deque()
        most_waiting = ROWS_AHEAD_FOR_EACH_REQUEST * self.concurrency
        # Unlike an executor's, these threads do not hold an interrupted process until their requests end.
        with self.client, ThreadPool(self.concurrency) as pool:
            for question in questions:
                waiting.append((question.prompt, pool.apply_async(self._answers, (question, skips))))
                while waiting:
                    prompt, result = waiting[0]
                    if not result.ready() and len(waiting) < most_waiting:
                        break
                    waiting.popleft()
                    yield prompt, result.get()
            yield from ((prompt, result.get()) for prompt, result in waiting)

    def _answers(self, question: Question, skips: bool) -> list[Completion]:
        answers: list[Completion] = []
        row, empty_replies = question.prompt.row, 0
        # Some servers give one answer whatever `n` says, and some give up on an answer half-way.
        while question.most_tokens and len(answers) < question.count:
            try:
                found = self._ask(question, already=len(answers))
            except self.openai.BadRequestError as error:
                if skips:
                    return []
                hint = "dataset.on_error=skip leaves such rows without answers."
                raise RunFailed(f"{self.url} refused row {row}: {first_line(error)}. {hint} {_GO_ON}") from None
            except self.openai.APIError as error:
                raise RunFailed(f"{self.url} failed on row {row}: {first_line(error)}. {_GO_ON}") from None
            empty_replies += not found
            if empty_replies > self.retries:
                raise RunFailed(f"{self.url} gave no whole answer to row {row}. {_GO_ON}")
            answers += found
        return answers[: question.count]

    def _ask(self, question: Question, already: int) -> list[Completion]:
        prompt, sampling = question.prompt, question.sampling
        reply = self.client.completions.with_raw_response.create(
            model=self.model,
            prompt=prompt.text,
            n=question.count - already,
            max_tokens=question.most_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed_of(prompt.row, already),
            # vLLM's own fields. The last two undo what it would take from the model's generation_config.json.
            extra_body={
                "stop_token_ids": question.stop_ids,
                "add_special_tokens": question.adds_special_tokens,
                "top_k": -1,
                "repetition_penalty": 1,
            },
        )
        try:
            body = json.loads(reply.content)
            choices = [Completion(choice["text"], choice["finish_reason"]) for choice in body["choices"]]
            self._check_tokens(prompt, (body.get("usage") or {}).get("prompt_tokens"))
        except (ValueError, KeyError, TypeError):
            return []
        return [one for one in choices if isinstance(one.text, str) and one.finish_reason in FINISH_REASONS]

    def _check_tokens(self, prompt: Prompt, counted: int | None) -> None:
        if counted and counted != len(prompt.ids) and not self._has_warned:
            self._has_warned = True
            console.warn(
                f"the server reads row {prompt.row} as {counted} tokens, and training as {len(prompt.ids)}. "
                "It may have another tokenizer, or add a second BOS."
            )
