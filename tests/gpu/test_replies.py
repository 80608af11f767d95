"""Generation on a GPU, beside plain `generate` on the CPU."""

from tests.support.conversations import MIXED, write_conversations
from tests.support.layouts import pp
from tests.support.replies import GENERATING, assert_plain_replies, with_many_ends


def test_a_pipelines_replies_are_plain_generates(gpu, tmp_path, tiny):
    data, file = write_conversations(tmp_path / "rows.jsonl", MIXED[:5]), tmp_path / "replies.jsonl"
    model = with_many_ends(tiny("qwen3_5"), tmp_path / "model", repetition_penalty=1.3, no_repeat_ngram_size=2)
    inputs = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data)
    gpu.train(*inputs, GENERATING, pp(2), "--export-hf", tmp_path / "export", "--eval-predictions", file, ranks=2)
    assert_plain_replies(file, tmp_path / "export", data)
