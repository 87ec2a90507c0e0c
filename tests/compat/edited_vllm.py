"""The installed vLLM with a few edits, as its next release might have them."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

INSTALLED = Path(find_spec("vllm").origin).parent


class EditedVllm:
    """Links to the installed files, in a folder for PYTHONPATH. An edited file becomes a copy."""

    def __init__(self, root):
        self.root = root
        shutil.copytree(INSTALLED, root / "vllm", copy_function=os.symlink)

    def replace(self, file, old, new):
        path = self.root / "vllm" / file
        text = path.read_text()
        assert old in text
        path.unlink()
        path.write_text(text.replace(old, new))

    def add_statement(self, file, function):
        """Changes a function's syntax tree, but not what it does."""
        text = (self.root / "vllm" / file).read_text()
        start = text.index(f"def {function}(")
        header = text[start : text.index(":\n", start) + 2]
        indent = start - text.rindex("\n", 0, start) + 3
        self.replace(file, header, f"{header}{' ' * indent}pass\n")

    @property
    def env(self):
        return {"PYTHONPATH": os.pathsep.join([str(self.root), os.environ["PYTHONPATH"]])}
