import functools
import os
import sys
import tempfile

import huggingface_hub.constants
import pytest
import transformers

from tests.support import conversations, tiny_models, tiny_omni
from tests.support.oldest import needs_type

# The ranks of a test share one machine and talk over gloo.
# pytest-xdist's workers do not see the command line. They inherit what their parent has decided.
if "--gpu" not in sys.argv and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Indexes stay out of the user's cache. Models stay where they are.
_CACHE = tempfile.TemporaryDirectory(prefix="megamm-cache-")
os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
os.environ["XDG_CACHE_HOME"] = _CACHE.name
transformers.logging.disable_progress_bar()
pytest.register_assert_rewrite("tests.support.parity", "tests.support.launch", "tests.support.preferences")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Leave the GPUs visible, for tests/gpu.")


def pytest_collection_modifyitems(items):
    """The slowest file starts first, or one worker would idle at the end while the other runs it."""
    items.sort(key=lambda item: item.path.name != "test_real_model.py")


def pytest_collection_finish():
    if "megamm.flags.parser" in sys.modules:  # Otherwise no test needs Megatron, which is slow to import.
        from tests.support.flag_caches import cache_flag_texts

        cache_flag_texts()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name, **changes to the decoder) is the folder of that model. Do not write to it."""

    @functools.cache
    def folder(name, **changes):
        maker = tiny_omni if name in tiny_omni.BUILDERS else tiny_models
        return maker.save(name, tmp_path_factory.mktemp(name), **changes)

    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return conversations.write_conversations(tmp_path_factory.mktemp("data") / "train.jsonl")


@pytest.fixture(scope="session")
def any_type(tmp_path_factory):
    """any_type(model type) is the folder of the census's tiny model, with rows in data/train.jsonl."""
    from megamm.models.own_forward.trial.narrow_copy import random_copy
    from tools.census.build import build

    @functools.cache
    def folder(name):
        needs_type(name)
        build(name, made := tmp_path_factory.mktemp(name))
        # The census's weights saturate some softmaxes, where rounding alone moves a gradient by over 1e-4.
        random_copy(transformers.AutoConfig.from_pretrained(made)).save_pretrained(made)
        return made

    return folder


@pytest.fixture(scope="session")
def s3_server():
    from tests.support.stores import S3

    server = S3()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An S3 server on loopback, with this process's environment set for it. See tests/support/stores.py."""
    s3_server.reset()
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server
