"""Generation on a GPU, beside plain `generate` on the CPU."""

from unittest import mock

from megamm.replies.engine import Engine
from tests.support import on_policy, oracle
from tests.support.conversations import MIXED, write_conversations
from tests.support.emulated_gpu import tally
from tests.support.emulated_gpu.training import tally_of
from tests.support.layouts import pp
from tests.support.predicting import flags_for
from tests.support.replies import GENERATING, assert_plain_replies, with_many_ends

from megatron.training.callbacks import Callback


class LabelledPasses(Callback):
    def on_train_start(self, context):
        stock = Engine._next_tokens

        def labelled(*args):
            with tally.label("pass"):
                tally.record("pass", "")
                return stock(*args)

        mock.patch.object(Engine, "_next_tokens", labelled).start()


def test_a_pipelines_replies_are_plain_generates(gpu, tmp_path, tiny):
    data, file = write_conversations(tmp_path / "rows.jsonl", MIXED[:5]), tmp_path / "replies.jsonl"
    model = with_many_ends(tiny("qwen3_5"), tmp_path / "model", repetition_penalty=1.3, no_repeat_ngram_size=2)
    inputs = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data)
    gpu.train(*inputs, GENERATING, pp(2), "--export-hf", tmp_path / "export", "--eval-predictions", file, ranks=2)
    assert_plain_replies(file, tmp_path / "export", data)


def test_megamm_predict_gives_plain_generates_replies(gpu, tmp_path, tiny):
    data, file = write_conversations(tmp_path / "rows.jsonl", MIXED[:6]), tmp_path / "replies.jsonl"
    model = with_many_ends(tiny("llava"), tmp_path / "model")
    gpu.command(*flags_for(model, data, file))
    assert_plain_replies(file, model, data)


def test_a_student_learns_from_its_own_replies(gpu, tmp_path, tiny, data):
    """A GPU's random numbers are not the CPU's, so the draw is made as good as greedy."""
    model, teacher = with_many_ends(tiny("qwen3_vl"), tmp_path / "model"), tiny("qwen3_vl", intermediate_size=40)
    inputs = ("--hf-model", model, "--teacher-model", teacher, "--train-data-path", data)
    run = gpu.train(
        *inputs, on_policy.BASE, "--global-batch-size 2 --kd-sample-temperature 1e-7", record=on_policy.STEPS
    )
    student, samples = oracle.load_model(model), oracle.load_samples(model, data)
    plain = on_policy.PlainStudent(model, student, oracle.load_model(teacher), temperature=0)
    on_policy.assert_trains_alike(run, plain, [(x, x) for x in samples], dict(student.named_parameters()))


def test_a_pass_waits_only_for_its_tokens(emulator, tmp_path, tiny):
    data = write_conversations(tmp_path / "rows.jsonl", MIXED[:5])
    settings = {"repetition_penalty": 1.3, "suppress_tokens": [7], "begin_suppress_tokens": [8, 9]}
    model = with_many_ends(tiny("qwen3_5_moe"), tmp_path / "model", **settings)
    inputs = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data)
    counted = tally_of(emulator.train(*inputs, GENERATING, "--bf16", callbacks=[LabelledPasses()]))
    waits = counted.count(tally.WAIT, "pass", by="line")
    assert waits.total() == counted.count("pass").total() > 4, waits
    assert not counted.count(tally.PAGEABLE_COPY, "pass")
