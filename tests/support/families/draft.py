"""Checkpoints with an MTP layer, and an oracle for DeepSeek V4's, which transformers lacks."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.checkpoints import write_checkpoint
from tests.support.families import checkpoint, new_folder
from tests.support.families.configs import CONFIGS
from tests.support.oracle import Oracle
from vllm_piton.selftest.checkpoints import randomize_weights


def _streams_and_logits(model, tokens, streams=None):
    """Return the last layer's residual streams, and the logits. `streams` enter the first layer."""
    captured = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, args: captured.append(args[0][0])):
        first = model.model.layers[0]
        with first.register_forward_pre_hook(
            lambda _, x: x if streams is None else (streams[None], *x[1:])
        ):
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return captured[0], logits


class DeepseekV4MTPOracle:
    """DeepSeek V4's MTP layer in plain torch.

    `model` is the folder of a checkpoint with this layer, and `config` is its `speculative_config`.
    """

    def __init__(self, **sizes):
        (config := CONFIGS["deepseek_v4"]()).update(sizes)
        self.model = Path(write_checkpoint(config, new_folder("whole")))
        self._target = Oracle(str(self.model)).model
        config.num_hidden_layers = 1
        config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
        folder, size = write_checkpoint(config, new_folder("draft")), config.hidden_size
        self._layer = Oracle(folder).model
        self._layer.lm_head = self._target.lm_head
        self._input_layers = nn.ModuleDict(
            {name: nn.RMSNorm(size, config.rms_norm_eps) for name in ("enorm", "hnorm")}
            | {name: nn.Linear(size, size, bias=False) for name in ("e_proj", "h_proj")}
        )
        randomize_weights(self._input_layers)

        self.config = {"method": "mtp", "num_speculative_tokens": 2}
        stored = load_file(Path(folder, "model.safetensors")) | self._input_layers.state_dict()
        named = {
            name.removeprefix("model.").removeprefix("layers.0."): x for name, x in stored.items()
        }
        added = {
            f"mtp.0.{name}": x
            for name, x in named.items()
            if not name.startswith(("embed", "head"))
        }
        save_file(load_file(file := self.model / "model.safetensors") | added, file)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Return the MTP layer's logits [vocab_size] for the token after `tokens` and `drafts`."""
        (streams, _), layers = _streams_and_logits(self._target, tokens[:-1]), self._input_layers
        for count in range(len(drafts) + 1):
            ids = [*tokens[1:], *drafts[:count]]
            embedded = layers.e_proj(
                layers.enorm(self._target.model.embed_tokens(torch.tensor(ids)))
            )
            inputs = layers.h_proj(layers.hnorm(streams)) + embedded[:, None]
            outputs, logits = _streams_and_logits(self._layer, ids, inputs)
            streams = torch.cat((streams, outputs[-1:]))
        return logits[-1]


def with_mtp_layer(family, source=None):
    """Return a copy of a checkpoint, with an MTP layer added under the published tensor names.

    The MTP layer copies the model's last layer that has full attention and, with DSA, an indexer.
    """
    folder = shutil.copytree(source or checkpoint(family), new_folder("whole") / "model")
    stored = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    count, size = text["num_hidden_layers"], text["hidden_size"]
    if family.startswith("qwen"):
        prefix, layer, projection = "mtp.", "mtp.layers.0.", "fc"
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    else:
        prefix = layer = f"model.layers.{count}."
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
    last = f".layers.{2 if family == 'glm_dsa' else count - 1}."
    added = {
        layer + name.partition(last)[2]: x.clone() for name, x in stored.items() if last in name
    }
    added |= {f"{prefix}{name}.weight": torch.ones(size) for name in norms}
    added[f"{prefix}{projection}.weight"] = torch.eye(size).repeat(1, 2)
    save_file(stored | added, folder / "model.safetensors")
    text |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
