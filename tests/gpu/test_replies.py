"""Generation on a GPU, beside plain `generate` on the CPU."""

from tests.support import on_policy, oracle
from tests.support.conversations import MIXED, write_conversations
from tests.support.layouts import pp
from tests.support.replies import GENERATING, assert_plain_replies, with_many_ends


def test_a_pipelines_replies_are_plain_generates(gpu, tmp_path, tiny):
    data, file = write_conversations(tmp_path / "rows.jsonl", MIXED[:5]), tmp_path / "replies.jsonl"
    model = with_many_ends(tiny("qwen3_5"), tmp_path / "model", repetition_penalty=1.3, no_repeat_ngram_size=2)
    inputs = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data)
    gpu.train(*inputs, GENERATING, pp(2), "--export-hf", tmp_path / "export", "--eval-predictions", file, ranks=2)
    assert_plain_replies(file, tmp_path / "export", data)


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
