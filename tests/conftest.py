import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Tests run side by side, and threads that wait for a busy core slow everything down.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--without-gpu", action="store_true", help="run tests/gpu on the CPU")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
