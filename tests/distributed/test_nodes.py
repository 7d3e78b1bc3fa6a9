"""A node that vanishes, or comes back too soon, must not leave the others waiting."""

import time

import pytest

from neuron_po.distributed import nodes
from neuron_po.distributed.nodes import Heartbeat, Node
from neuron_po.distributed.spawning import Launcher
from neuron_po.errors import RunFailed
from tests.support.processes import call, wait_until


def wait_as_in_a_collective():
    time.sleep(600)


def lose_the_second_node(restarts):
    nodes.HEARTBEAT_SECONDS = 0.01
    with Launcher(Node(0, 2)) as launcher:
        node = Node(1, 2, port=launcher.node.port)
        second = Heartbeat(node)
        wait_until(lambda: len(launcher._heartbeat._heard) == 2)
        assert launcher._heartbeat.lost_node() is None
        second.stop()
        if restarts:
            Heartbeat(node)
        else:
            time.sleep(1)
            nodes.SILENCE_SECONDS = 0.9
        with pytest.raises(RunFailed, match="Node 1 is gone"):
            launcher.run(f"{__name__}:wait_as_in_a_collective", {}, 1, {})


@pytest.mark.parametrize("restarts", [False, True])
def test_the_others_ranks_are_ended(restarts):
    call(lose_the_second_node, restarts)
