import asyncio
import functools
import re
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from neuron_po import Refused
from neuron_po.distributed.ranks import Ranks
from neuron_po.rewards import RewardFailed, open_reward, python_bridge, reward_sources

RECORDS = [
    {"prompt": "1+1?", "responses": ["2", "eleven"], "token_ids": [[5], [6, 7]], "solution": "2"},
    {"prompt": "2+2?", "responses": ["5", "4", ""], "token_ids": [[8], [9], []], "solution": "4"},
    {"prompt": "3+3?", "responses": ["6"], "token_ids": [[4]], "solution": "6"},
]
WHERE = [f"sums.jsonl, line {number}" for number in (1, 2, 3)]


def scores(reward, records=RECORDS, **options):
    with open_reward(reward_sources(reward), Ranks(), **options) as opened:
        return opened(records, WHERE[: len(records)], {"global_step": 7})


def is_right(completions, solution, **kwargs):
    return [float(answer == truth) for answer, truth in zip(completions, solution, strict=True)]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_function_gets_what_trl_gives_it(is_chat):
    from accelerate import PartialState
    from trl import GRPOTrainer

    calls = []

    def spy(**arguments):
        calls.append(arguments)
        return [0.0] * 6

    def said(role, text):
        return [{"role": role, "content": text}] if is_chat else text

    records = [record | {"prompt": said("user", record["prompt"])} for record in RECORDS]
    scores(spy, records)
    inputs = [{key: record[key] for key in ("prompt", "solution")} for record in records for _ in record["responses"]]
    trainer = SimpleNamespace(reward_funcs=[spy], reward_func_names=["spy"], reward_processing_classes=[None])
    vars(trainer).update(environments=None, _log_metric=None, _log_completion_extra=None, state=SimpleNamespace())
    vars(trainer).update(
        accelerator=SimpleNamespace(device="cpu", is_main_process=False), args=SimpleNamespace(report_to=[])
    )
    trainer.state.global_step = 7
    completions = [said("assistant", text) for record in records for text in record["responses"]]
    ids = [ids for record in records for ids in record["token_ids"]]
    PartialState(cpu=True)
    GRPOTrainer._calculate_rewards(trainer, inputs, [one["prompt"] for one in inputs], completions, ids)
    ours, theirs = calls
    assert ours.keys() == theirs.keys() and ours["trainer_state"].global_step == 7
    assert all(ours[key] == theirs[key] for key in ("prompts", "completions", "completion_ids", "solution"))


def test_a_weighted_list_skips_none_and_logs_each_function():
    async def long(completions, log_metric, log_extra):
        await asyncio.sleep(0)
        log_metric("longest", max(map(len, completions)))
        log_extra("letters", [len(text) for text in completions])
        return [len(text) or None for text in completions]

    def ones(completions, value, **kwargs):
        return np.array([value if text else None for text in completions])

    found = scores([{"source": long, "weight": -0.5}, functools.partial(ones, value=3)])
    assert found.values == [[2.5, 0], [2.5, 2.5, None], [2.5]]
    assert found.extras == [{"letters": [1, 6]}, {"letters": [1, 1, 0]}, {"letters": [1]}]
    assert found.metrics == pytest.approx(
        {
            "longest": 6,
            "rewards/long/mean": 2,
            "rewards/long/std": 5**0.5,
            "rewards/ones/mean": 3,
            "rewards/ones/std": 0,
        }
    )


def swallows():
    try:
        time.sleep(30)
    except BaseException:
        return 0


def sets_an_alarm_and_hangs():
    signal.alarm(0)
    re.match(r"(a+)+$", "a" * 60 + "b")


@pytest.mark.parametrize(
    ("on_five", "message"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError: division by zero \(test_functions.py, line \d+\)"),
        (lambda: sys.exit(0), "raised SystemExit"),
        (lambda: float("nan"), "returned nan"),
        (lambda: "1", "returned '1'"),
        (swallows, "did not return within 0.1 seconds"),
        (sets_an_alarm_and_hangs, "did not return within 0.1 seconds"),
    ],
)
def test_a_failure_names_the_function_and_the_record(on_five, message):
    def check(completions, **kwargs):
        return [on_five() if text == "5" else 1 for text in completions]

    with pytest.raises(RewardFailed, match=f"function check failed on sums.jsonl, line 2: it {message}"):
        scores({"source": check, "timeout": 0.1 if "within" in message else 60})


def test_a_hang_is_ended_in_async_code_and_off_the_main_thread():
    async def waits(completions, **kwargs):
        return [await asyncio.sleep(30 * (text == "6"), 1) for text in completions]

    def blocks(completions, **kwargs):
        return [released.wait(30 * (text == "6")) for text in completions]

    released = threading.Event()
    for function in (waits, blocks):
        with pytest.raises(RewardFailed, match="line 3: it did not return"):
            asyncio.run(asyncio.to_thread(scores, {"source": function, "timeout": 0.1}))
    released.set()


def test_a_wrong_count_names_the_record_that_was_passed_over():
    with pytest.raises(RewardFailed, match="line 2: it returned 5 rewards for 6 answers"):
        scores(lambda completions, **kwargs: [1 for text in completions if text])


def test_a_function_cannot_change_the_records():
    records = [{"prompt": [{"role": "user", "content": "Hi"}], "responses": ["a", "b"]}]
    assert scores(lambda prompts: [len(turns.pop()) for turns in prompts], records).values == [[2, 2]]
    assert len(records[0]["prompt"]) == 1


def test_columns_are_checked_before_any_answer_and_filled_where_a_record_lacks_one():
    with pytest.raises(Refused, match=r"is_right needs the argument solution.*It gets .*, answer"):
        scores(is_right, columns=["prompt", "answer"])
    assert scores(is_right, [{"prompt": "?", "responses": ["a"]}], columns=["solution"]).values == [[0]]


def test_a_file_finds_its_neighbours_and_its_identity_follows_its_text(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("checks").mkdir()
    Path("checks/scale_of_reward.py").write_text("SCALE = 2")
    identities = []
    for extra in (0, 1):
        text = f"from scale_of_reward import SCALE\ndef f(completions): return [SCALE + {extra}] * len(completions)"
        Path("checks/mine.py").write_text(text)
        with open_reward(reward_sources("checks/mine.py:f"), Ranks()) as reward:
            assert reward(RECORDS[2:]).values == [[2 + extra]]
            identities.append(reward.identity())
    assert identities[0] != identities[1]
    for source, message in [("checks/mine.py:g", "has no function g"), ("gone.py:f", "there is no file")]:
        with pytest.raises(Refused, match=message):
            scores(source)


def test_a_rank_in_another_process_reaches_a_python_function_through_the_bridge():
    sources = reward_sources(is_right)
    sent = [source.model_dump(mode="json") for source in sources]
    with open_reward(sent, Ranks(), bridge=python_bridge(sources)) as reward:
        assert reward(RECORDS).values == [[1, 0], [0, 1, 0], [1]]
    with pytest.raises(Refused, match="is_right was given as a Python function"), open_reward(sent, Ranks()):
        pass
