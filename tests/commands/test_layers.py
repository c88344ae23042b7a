import ast
import subprocess
import sys
from pathlib import Path

LAUNCH = Path(__file__).parents[2] / "launch"
ORDER = (
    "runtime configs data features workdir training fitting models inference shipping report runs"
)
RANKS = {folder: rank for rank, folder in enumerate(ORDER.split())}


def test_no_import_runs_backwards():
    def rank(name):
        return RANKS.get(name, len(RANKS) + (not (LAUNCH / name).is_dir()))

    imports = [
        (path.relative_to(LAUNCH).parts[0], name.split(".")[1])
        for path in LAUNCH.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "launch"
        for name in (f"{node.module}.{alias.name}" for alias in node.names)
    ]
    assert len(imports) > 100
    assert {pair for pair in imports if rank(pair[0]) < rank(pair[1])} == set()


def test_a_prediction_does_not_import_what_only_training_needs():
    heavy = ["matplotlib", "orbax", "sklearn", "chardet", "huggingface_hub", "scipy.optimize"]
    code = f"import sys, launch.predict; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=LAUNCH.parent) == b"[]\n"
