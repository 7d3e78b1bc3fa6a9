"""One batch through the network: tokens in, and for each token what the head says of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from neuron_po.data.pack.batches import Tokens
from neuron_po.model.describe import families
from neuron_po.model.describe.model_spec import REWARD_HEAD, rows_name
from neuron_po.model.network.attention import Blocks, Forest
from neuron_po.model.network.decoding import Decoding
from neuron_po.model.network.earlier_rows import RowContext
from neuron_po.model.network.heads import reward_head
from neuron_po.model.network.mixture.routing import Routing
from neuron_po.model.network.network import Network


class DeviceBatch(NamedTuple):
    tokens: Tensor
    """`Tokens`, stacked."""
    prompts: Tensor | None = None
    """For an encoder: ids, and 1 where there is one."""
    scored: Tensor | None = None
    """The tokens that the head sees, in the flattened batch. None for all."""
    block_keys: Tensor | None = None
    block_sizes: Tensor | None = None
    """On the host."""
    inverse_temperature: Tensor | None = None


def token_values(
    network: Network,
    adapter: dict[str, Tensor],
    batch: DeviceBatch,
    context: RowContext | None = None,
    routing: Routing | None = None,
    collision: bool = False,
) -> Tensor:
    """[tokens, HEAD_COLUMNS]: log-probability or reward, entropy, 1 if likeliest, mean logit, log(sum of p^2)."""
    model_spec = network.model_spec
    network.routers.routing = routing
    if network.last_mlp:
        network.last_mlp.scored = batch.scored
    if model_spec.packing_mode.rows == "trees":
        hidden = through_trees(network, batch, context)
    else:
        hidden = _through_stock_model(network, batch, routing)
    hidden, targets = hidden.flatten(0, 1), Tokens(*batch.tokens).target.flatten()
    if batch.scored is not None:
        hidden, targets = hidden.index_select(0, batch.scored), targets.index_select(0, batch.scored)
    if model_spec.reward:
        return reward_head(hidden, adapter[REWARD_HEAD], network.backend)
    rows = adapter.get(rows_name(model_spec.tables[-1]))
    return network.head(hidden, targets, rows, collision, batch.inverse_temperature)


def next_logits(network: Network, adapter: dict[str, Tensor], decoding: Decoding) -> Tensor:
    """[slots, this rank's columns]. The slots' tokens pass through the model as one row."""
    slots = decoding.slots
    hidden = network.head_input(input_ids=slots.ids[None], position_ids=slots.position[None], forest=decoding)
    return all_logits(network, adapter, hidden[0])


def all_logits(network: Network, adapter: dict[str, Tensor], hidden: Tensor) -> Tensor:
    return network.head.all_logits(hidden, adapter.get(rows_name(network.model_spec.tables[-1])))


def through_trees(network: Network, batch: DeviceBatch, context: RowContext | None) -> Tensor:
    model_spec, tokens = network.model_spec, Tokens(*batch.tokens)
    if batch.block_sizes is not None:
        blocks = Blocks(batch.block_keys, batch.block_sizes.tolist())
    else:
        blocks = Blocks.causal(tokens.ids.shape[1]) if model_spec.takes_forest else Blocks()
    window = families.sliding_window(model_spec.config)
    forest = Forest.grow(batch.tokens, blocks, window, network.backend, context)
    # A model from before transformers' attention interface takes the mask as it is.
    attention = {"forest": forest} if model_spec.takes_forest else {"attention_mask": forest.masks[window][0]}
    return network.head_input(input_ids=tokens.ids, position_ids=tokens.position, **attention)


def _through_stock_model(network: Network, batch: DeviceBatch, routing: Routing | None) -> Tensor:
    """A row holds one sequence. No token sees the padding to its right, so that needs no mask."""
    # What lies past the model's positions is all padding, and a table of positions would have no row for it.
    longest = network.model_spec.longest_sequence
    tokens = Tokens(*batch.tokens[..., :longest])
    if routing:
        routing.copies = tokens.copies.flatten()
    if batch.prompts is None:
        hidden = network.head_input(input_ids=tokens.ids)
    else:
        hidden = _through_encoder(network, tokens, batch.prompts[..., :longest])
    return torch.nn.functional.pad(hidden, (0, 0, 0, batch.tokens.shape[-1] - hidden.shape[1]))


def _through_encoder(network: Network, tokens: Tokens, prompts: Tensor) -> Tensor:
    """Encode each prompt once, and give it to all the rows that answer it."""
    ids, present = prompts
    encoded = network.model.get_encoder()(input_ids=ids, attention_mask=present)[0]

    def for_each_answer(tensor: Tensor) -> Tensor:
        answers = len(tokens.ids) // len(ids)
        return tensor[:, None].expand(-1, answers, *tensor.shape[1:]).flatten(0, 1)

    start = torch.full_like(tokens.ids[:, :1], families.decoder_start(network.model_spec.config))
    return network.head_input(
        encoder_outputs=BaseModelOutput(for_each_answer(encoded)),
        attention_mask=for_each_answer(present),
        decoder_input_ids=torch.cat([start, tokens.ids[:, 1:]], 1),
    )
