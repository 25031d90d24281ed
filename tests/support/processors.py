"""A custom logits processor, written as a user would write one."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Echo(LogitsProcessor):
    """Forces the token from n positions back, if the request's `extra_args` has {"echo": n}.

    With {"raise_in": "add_request"} or {"raise_in": "apply"}, that method raises.
    """

    def __init__(self, vllm_config, req_states):
        self.states = req_states
        self.arguments = {}

    @classmethod
    def validate_params(cls, sampling_params):
        if (sampling_params.extra_args or {}).get("echo", 1) < 1:
            raise ValueError("echo must be positive")

    def add_request(self, req_idx, sampling_params):
        self.arguments[req_idx] = arguments = sampling_params.extra_args or {}
        if arguments.get("raise_in") == "add_request":
            raise KeyError("refused")
        return bool(arguments)

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            arguments = self.arguments[slot]
            if arguments.get("raise_in") == "apply":
                raise KeyError("broken")
            if back := arguments.get("echo"):
                known = self.states.all_token_ids.gpu[slot, : self.states.total_len.gpu[slot]]
                drafts = ctx.input_ids[row + 1 - ctx.expanded_local_pos[row] : row + 1]
                history = torch.cat((known, drafts))
                assert (ctx.pos[row], ctx.input_ids[row]) == (len(history) - 1, history[-1])
                logits[row] = -torch.inf
                logits[row, history[-back]] = 0
        return logits
