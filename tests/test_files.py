"""What is said of a user's files."""

from pathlib import Path

import pytest

import common


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("private/10:30/model", "model"),
        ("private/10:30/rewards.py:length", "rewards.py:length"),
        ("owner/model", "owner/model"),
    ],
)
def test_a_local_paths_folders_stay_private(name, expected):
    Path("private/10:30/model").mkdir(parents=True)
    Path("private/10:30/rewards.py").touch()
    assert common.public_name(name) == expected
