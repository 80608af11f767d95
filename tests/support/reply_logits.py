"""The logits behind each token of a reply. A tiny model's likeliest token would survive many a wrong position."""

import os
from collections import defaultdict
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from megamm.replies.greedy import Greedy

from megatron.training.callbacks import Callback


class LogitRecorder(Callback):
    """Notes what the validation's replies are chosen from, and leaves the process as it found it."""

    def __init__(self, folder):
        self.folder = folder

    def on_eval_start(self, context):
        self.rows, choose = defaultdict(list), Greedy.__call__

        def noting(greedy, logits, replies):
            for reply, row in zip(replies, logits.cpu(), strict=True):
                self.rows[str(reply.key)].append(row.clone())
            return choose(greedy, logits, replies)

        self.patch = mock.patch.object(Greedy, "__call__", noting)
        self.patch.start()

    def on_eval_end(self, context):
        self.patch.stop()
        tensors = {key: torch.stack(rows) for key, rows in self.rows.items()}
        save_file(tensors, self.folder / f"logits{os.environ['RANK']}.safetensors")


def recorded_logits(folder):
    """Returns each row's, [tokens, vocabulary]."""
    rows = {int(key): x for path in folder.glob("logits*.safetensors") for key, x in load_file(path).items()}
    return [rows[key] for key in sorted(rows)]
