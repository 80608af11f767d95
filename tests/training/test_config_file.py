import pytest

from megamm import UserError
from megamm.training.arguments import parse_flags
from tests.support.launch import words

YAML = """\
model:
  hf_model: some/model
  freeze: [vision, projector]
  processor-kwargs: {size: {longest_edge: 512}}
optimizer:
  optimizer: adam
  lr: 1e-5
  component_lr: {vision: 2e-6}
data-path: [a.jsonl, my data.jsonl]
split: [98, 2, 0]
train-epochs: 2
bf16: true
sequence-parallel: false
shuffle: false
tensorboard-dir:
"""


def parse(tmp_path, text, flags="", encoding="utf-8"):
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    return parse_flags(words("--config", tmp_path / "run.yaml", flags))


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_sections_dashes_and_underscores_all_name_flags(tmp_path, newline, encoding):
    args = parse(tmp_path, YAML.replace("\n", newline), encoding=encoding)
    assert (args.hf_model, args.freeze, args.lr) == ("some/model", ["vision", "projector"], 1e-5)
    assert (args.processor_kwargs, args.component_lr) == ({"size": {"longest_edge": 512}}, [("vision", 2e-6)])
    assert (args.data_path, args.split, args.train_epochs) == (["a.jsonl", "my data.jsonl"], "98,2,0", 2)
    assert (args.bf16, args.sequence_parallel, args.shuffle, args.tensorboard_dir) == (True, False, False, None)


def test_the_command_line_wins(tmp_path):
    args = parse(tmp_path, YAML, "--lr=2e-5 --freeze vision --train-iters 5 --train-data-path b.jsonl --no-bf16")
    assert (args.lr, args.freeze, args.bf16) == (2e-5, ["vision"], False)
    assert (args.train_iters, args.train_epochs, args.data_path, args.split) == (5, None, None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seq_lenght: 5", "--seq-lenght is not a flag. Did you mean --seq-length"),
        ("fp16: true", "--fp16 is a Megatron flag"),
        ("lr: 1\nlr: 2", "lr is set twice"),
        ("a: {min_lr: 1}\nb: {min-lr: 2}", "min-lr is set twice"),
        ("bf16: maybe", "Write true or false"),
        ("lr: [1, 2]", "one value"),
        ("lr: 1\n\tseed: 2", "not valid YAML.*line 2"),
        ("- lr", "flag-name: value"),
        ("lr: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_key(tmp_path, text, message):
    with pytest.raises(UserError, match=f"run.yaml: .*{message}"):
        parse(tmp_path, text)
