import functools

import checkpoints
import pytest
from harness import SMALL_MODEL, Server, dsas


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny random checkpoint."""
    return functools.cache(lambda family: checkpoints.make(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def real():
    """SmolLM2-135M, for what needs a model that makes sense or takes its time."""
    with Server(SMALL_MODEL, "--scorer", "self", "--cache-size", "1GiB") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(checkpoint):
    with Server(checkpoint("qwen3"), "--scorer", "self", "--served-model-name", "acme/tiny") as server:
        yield server


@pytest.fixture(scope="session")
def profile(tmp_path_factory):
    """A profile of SmolLM2-135M, fitted on the built-in set."""
    path = tmp_path_factory.mktemp("profile") / "profile.json"
    dsas("calibrate", "--model", SMALL_MODEL, "--quant", "int8", "--generated", 16, "--output", path)
    return path


@pytest.fixture(scope="session")
def focused(profile):
    with Server(SMALL_MODEL, "--profile", profile, "--dtype", "f32", "--cache-size", "1GiB") as server:
        yield server


@pytest.fixture(scope="session")
def scored():
    """SmolLM2-135M, with a second copy as its scorer."""
    flags = ["--scorer", SMALL_MODEL, "--default-mode", "focus", "--quant", "int8", "--cache-size", "1GiB"]
    with Server(SMALL_MODEL, *flags) as server:
        yield server
