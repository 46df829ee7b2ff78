"""Small text files that would cost their parsers much time or memory."""

import sys

import pytest
import yaml

from tests.fs.test_volume import PEAK_MEMORY
from tests.layout import samples as s
from tests.layout.examining import examined
from tests.support.command import COMMAND, run, write_tree

LIST = b"TABLE = [" + b"1," * 127_000 + b"]\n"


def test_a_python_model_with_a_long_list_stays_under_100_mib(tmp_path, dest):
    source = write_tree(tmp_path / "source", {"m/1/model.py": LIST + b"class TritonPythonModel: ..."})
    measured = [sys.executable, "-Sc", PEAK_MEMORY, *COMMAND]
    result = run(source, dest, "--server=triton", command=measured).ok("too long to parse")
    assert int(result.stdout) <= 100 * 1024


@pytest.mark.parametrize(
    ("files", "server"),
    [
        ({"model.pt": s.STATE_DICT, "net.py": LIST + s.NET}, "pytorchserver"),
        (
            s.TRANSFORMER
            | {"config.json": b'{"auto_map": {"AutoConfig": "own.Net"}}', "own.py": LIST + s.NET},
            "transformers",
        ),
        ({"MLmodel": s.MLMODEL + b"table: [" + b"1," * 100_000 + b"]", "model.pkl": s.PICKLE}, "mlflow"),
    ],
    ids=["class file", "own code", "MLmodel"],
)
def test_a_file_that_is_too_long_to_parse_passes_with_a_note(files, server):
    result = examined(files, server)
    assert result.problems == []
    assert "too long to parse" in result.text


def test_open_brackets_in_mlmodel_are_refused_after_a_few():
    """Each bracket that the scanner takes costs it a pass over those before it."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_code is yaml.scanner.Scanner.fetch_flow_sequence_start.__code__

    sys.setprofile(count)
    try:
        result = examined({"MLmodel": b"[" * 2048}, "mlflow")
    finally:
        sys.setprofile(None)
    assert (result.problems, "nested too deeply" in result.text) == (["invalid-config"], True)
    assert 0 < calls < 100


def test_aliases_in_mlmodel_are_not_expanded():
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(30))]
    text = "\n".join([*lines, "flavors: {python_function: {loader_module: *a30}}"])
    assert examined({"MLmodel": text.encode()}, "mlflow").problems == ["no-pyfunc"]
