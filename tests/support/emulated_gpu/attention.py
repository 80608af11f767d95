"""The variable-length kernels behind torch's `varlen_attn`, with their limits. Tensors are [tokens, heads, dim]."""

import itertools
from typing import NamedTuple

import torch

from tests.support.emulated_gpu.matmuls import require

_WIDEST_HEAD = {"FlashAttention": 256, "cuDNN": 128}


class _Problem(NamedTuple):
    kernel: str
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int
    scale: float
    left: int  # how far a query sees; -1 for no limit
    right: int

    @classmethod
    def of(cls, kernel, op, args, kwargs):
        """From the arguments of a forward or a backward operator, which it also returns by name."""
        given = {one.name: one.default_value for one in op._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        require(not given["dropout_p"], "the emulator has no attention dropout")
        left, right = (given.get(f"window_size_{side}") for side in ("left", "right"))
        problem = cls(
            kernel,
            *(given[name] for name in ("query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k")),
            given["scale"] or given["query"].shape[2] ** -0.5,
            -1 if left is None else left,
            0 if given["is_causal"] else -1 if right is None else right,
        )
        problem.check()
        return problem, given

    def check(self):
        name, operands, width = self.kernel, (self.query, self.key, self.value), self.query.shape[2]
        require({x.dtype for x in operands} in ({torch.bfloat16}, {torch.float16}), f"{name} takes only bf16 or fp16")
        require(width % 8 == 0 and width <= _WIDEST_HEAD[name], f"{name} takes no heads of {width}")
        require(self.query.shape[1] % self.key.shape[1] == 0, f"{name}: the key heads must divide the query heads")
        require(all(x.stride(2) == 1 for x in operands), f"{name} needs a contiguous last dimension")
        aligned = all(step % 8 == 0 for x in operands for step in (*x.stride()[:2], x.storage_offset()))
        require(aligned, f"{name} reads 16 bytes at a time: misaligned address")
        for starts, most, rows in (
            (self.query_starts, self.most_queries, len(self.query)),
            (self.key_starts, self.most_keys, len(self.key)),
        ):
            require(starts.dtype == torch.int32 and starts.is_contiguous(), f"{name} takes contiguous int32 starts")
            require(len(starts) > 1 and starts[-1] == rows, f"{name} would leave rows unwritten, or read past them")
            require(starts.diff().max() <= most, f"{name} would skip the end of the longest sequence")

    def sequences(self):
        """For each: its rows of the queries and of the keys, its [heads, tokens, dim] operands, and its scores."""
        per_key = self.query.shape[1] // self.key.shape[1]
        edges = (itertools.pairwise(starts.tolist()) for starts in (self.query_starts, self.key_starts))
        for rows, columns in zip(*edges, strict=True):
            rows, columns = slice(*rows), slice(*columns)
            query = _by_head(self.query[rows])
            key, value = (_by_head(x[columns]).repeat_interleave(per_key, 0) for x in (self.key, self.value))
            queries, keys = query.shape[1], key.shape[1]
            first = 0 if self.kernel == "cuDNN" else keys - queries  # the key at which the first query stands
            back = torch.arange(first, first + queries)[:, None] - torch.arange(keys)
            hidden = ((back > self.left) & (self.left >= 0)) | ((-back > self.right) & (self.right >= 0))
            yield rows, columns, query, key, value, (query @ key.mT * self.scale).masked_fill(hidden, -torch.inf)

    def forward(self):
        output, log_sums = torch.empty_like(self.query), torch.empty(self.query.shape[1], len(self.query))
        for rows, _, _, _, value, scores in self.sequences():
            output[rows] = (_softmax(scores) @ value).transpose(0, 1)
            log_sums[:, rows] = scores.logsumexp(2)
        return output, log_sums

    def backward(self, gradient, output, log_sums):
        """As the kernels do, it trusts the output and the log-sum-exp that it is given."""
        wanted = (self.query.shape[1], len(self.query))
        require(log_sums.shape == wanted and log_sums.is_contiguous(), f"{self.kernel} reads [heads, tokens] log sums")
        require(log_sums.dtype == torch.float32, f"{self.kernel} reads its log sums as fp32")
        require(gradient.dtype == output.dtype == self.query.dtype, f"{self.kernel} takes one dtype")
        to_query, to_key, to_value = map(torch.empty_like, (self.query, self.key, self.value))
        for rows, columns, query, key, value, scores in self.sequences():
            weights, to_output = (scores - log_sums[:, rows, None]).exp(), _by_head(gradient[rows])
            to_weights = to_output @ value.mT
            to_scores = weights * (to_weights - (to_output * _by_head(output[rows])).sum(2, keepdim=True)) * self.scale
            to_query[rows] = (to_scores @ key).transpose(0, 1)
            for whole, part in ((to_key, to_scores.mT @ query), (to_value, weights.mT @ to_output)):
                whole[columns] = part.unflatten(0, (self.key.shape[1], -1)).sum(1).transpose(0, 1)
        return to_query, to_key, to_value


def _by_head(tensor):
    return tensor.float().transpose(0, 1)


def _softmax(scores):
    """A query that sees no key gives zeros."""
    return scores.softmax(2).masked_fill(scores.isneginf().all(2, keepdim=True), 0)


def _flash_forward(op, *args, **kwargs):
    problem, _ = _Problem.of("FlashAttention", op, args, kwargs)
    return *problem.forward(), torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), torch.empty(0)


def _cudnn_forward(op, *args, **kwargs):
    problem, _ = _Problem.of("cuDNN", op, args, kwargs)
    seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
    sequences = problem.query_starts, problem.key_starts, problem.most_queries, problem.most_keys
    return *problem.forward(), *sequences, seed, offset, torch.empty(0)


def _backward(kernel):
    def run(op, *args, **kwargs):
        problem, given = _Problem.of(kernel, op, args, kwargs)
        return problem.backward(given["grad_out"], given["out"], given["logsumexp"])

    return run


KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _backward("FlashAttention"),
    "_cudnn_attention_forward": _cudnn_forward,
    "_cudnn_attention_backward": _backward("cuDNN"),
}
