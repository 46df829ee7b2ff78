"""`--pickles known` admits what the real libraries save."""

import functools
from pathlib import Path

import pytest

from initializer.core.errors import UnsafeContent
from initializer.policy.pickles import refuse_pickles
from tests.layout.formats import libraries
from tests.servers import environments
from tests.support import tools

pytestmark = pytest.mark.servers


@pytest.mark.parametrize(
    ("python", "groups", "least"),
    [
        (libraries.python, ["scikit_learn", "boosters"], 400),
        (lambda: environments.mlserver() / "bin/python", ["scikit_learn", "boosters"], 400),
        (lambda: environments.transformers() / "bin/python", ["torch"], 4),
    ],
    ids=["newest", "mlserver", "torch"],
)
def test_every_file_is_admitted_as_known_and_refused_as_a_pickle(tmp_path, python, groups, least):
    tools.call(
        python(), "-P", Path(__file__).with_name("save_models.py"), *groups, cwd=tmp_path, env=libraries.QUIET
    )
    sizes = {str(path): path.stat().st_size for path in tmp_path.iterdir()}
    assert len(sizes) >= least
    refusals = []
    for path, size in sizes.items():
        try:
            refuse_pickles({path: size}, functools.partial(open, mode="rb"), "known")
        except UnsafeContent as refusal:
            refusals.append(str(refusal))
        with pytest.raises(UnsafeContent, match="--pickles is none"):
            refuse_pickles({path: size}, functools.partial(open, mode="rb"), "none")
    assert refusals == []
