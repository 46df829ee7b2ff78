"""The real libraries that write the sample files and judge our checks, installed on first use."""

from pathlib import Path

from tests.support import tools

PROGRAMS = Path(__file__).parent / "programs"
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}

_PINS = (
    *("tensorflow-cpu==2.22.0", "keras==3.16.0", "onnx==1.24.0", "onnxruntime==1.32.0", "gguf==0.19.0"),
    *("safetensors==0.8.0", "xgboost-cpu==3.2.0", "lightgbm==4.7.0", "catboost==1.2.10", "skops==0.16.0"),
    *("scikit-learn==1.9.1", "joblib==1.6.0", "pandas==3.1.2", "dill==0.4.1", "lz4==4.4.5"),
)
_OPENVINO = "openvino==2026.5.1"


def python() -> Path:
    """An interpreter with every library but PyTorch, which has an environment of its own."""

    def build(directory: Path) -> None:
        tools.uv("venv", "--no-project", "--allow-existing", "--python", tools.interpreter("3.11"), directory)
        tools.uv("pip", "install", "--python", directory / "bin/python", *_PINS)
        # Without its dependencies, one of which reports usage to Intel.
        tools.uv("pip", "install", "--python", directory / "bin/python", "--no-deps", _OPENVINO)

    return tools.cached([*_PINS, _OPENVINO], build) / "bin/python"
