"""The record of vLLM's code: that it is current, and what it notices."""

import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import vllm
from edited_vllm import INSTALLED, EditedVllm
from support.engine import Remote

from scripts import vllm_record
from vllm_sink.compat.check import find_refusal
from vllm_sink.compat.record import Entry, Record
from vllm_sink.compat.source import ABSENT, PRESENT, SourceTree

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
# With the syntax that newer Pythons parse into other trees.
SAMPLE = '''
from os import sep
class Outer:
    limit: int = 3
    async def method(self, a, *, b=None, c=1):
        """Words."""
        return {**a, "é\\U0001f6dc": f"{b:>{c}}" "text" f"{b!r:}", 2: u"x"}  # why
'''


def survey(question):
    """In a child, because it imports every module of the plugin."""

    def ask():
        from scripts.survey import Survey

        return question(Survey())

    with Remote() as child:
        return child.call(ask)


def test_the_record_is_current_and_every_patch_is_declared():
    found, problems = survey(lambda done: (done.record, done.problems))
    stored = Record.load()
    assert problems == []
    way_out = "Run `python -m scripts.vllm_record update`."
    assert (set(stored.entries), stored.optional) == (set(found.entries), found.optional), way_out


@pytest.mark.parametrize(
    ("target", "user"),
    [
        ("vllm.v1.engine.input_processor:InputProcessor.process_inputs", "server.engine_admission"),
        (f"{SCHEDULER}._clip_prefill_chunk_end", "scheduler.scheduler"),
        # Overridden by a mixin; copied; replaced for one call; wrapped where imported; a helper's import.
        (
            "vllm.v1.attention.backends.triton_attn:TritonAttentionMetadataBuilder.build",
            "worker.attention.triton",
        ),
        ("vllm.v1.attention.backends.flash_attn:FlashAttentionImpl.forward", "worker.attention.flash"),
        ("vllm.v1.attention.ops.triton_unified_attention:reduce_segments", "worker.attention.triton"),
        ("vllm.entrypoints.serve.utils.api_utils:should_include_usage", "speedups.chat_stream_records"),
        ("vllm.utils.gc_utils:gc_untrack", "speedups.parser_history"),
    ],
)
def test_each_kind_of_reliance_is_recorded(target, user):
    (entry,) = [entry for entry in Record.load().entries if entry.target == target]
    assert user in entry.users
    assert entry.digest != ABSENT


def test_an_update_does_not_drop_an_override_whose_target_is_gone():
    stored = Record.load()
    lost = Entry(f"{SCHEDULER}._note_stall", "0" * 12, ("scheduler.scheduler",))
    earlier = replace(stored, entries=[*stored.entries, lost])
    (problem,) = survey(lambda done: done.lost_overrides(earlier))
    assert f"scheduler.scheduler overrides {lost.target}, which is gone" in problem


def digest(folder, source, name="Outer.method"):
    (folder / "sample.py").write_text(source)
    return SourceTree(folder).digest(f"sample:{name}")


def test_a_digest_is_the_same_under_every_python(tmp_path):
    assert digest(tmp_path, SAMPLE) == "7a0981df3f1e"


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("Words.", "Other words.", False),
        ("# why", "", False),
        ("self, a,", "\nself,\n a,", False),
        ("limit: int = 3", "limit: int = 4", False),
        ("b=None, c=1", "b=None, c=2", True),
        ("b=None, c=1", "b, c=1", True),
        ("async def", "def", True),
        ("{b!r:}", "{b!s:}", True),
        ("    async def", "    @staticmethod\n    async def", True),
    ],
)
def test_only_a_functions_own_code_counts(tmp_path, old, new, counts):
    assert old in SAMPLE
    assert (digest(tmp_path, SAMPLE.replace(old, new)) != digest(tmp_path, SAMPLE)) == counts


def test_names_that_are_imported_or_missing(tmp_path):
    assert [digest(tmp_path, SAMPLE, name) for name in ("sep", "Outer.other", "Other.method")] == [
        PRESENT,
        ABSENT,
        ABSENT,
    ]


def test_the_command_lists_what_differs_in_a_wheel(tmp_path, capsys):
    edited = EditedVllm(tmp_path)
    edited.replace("v1/core/sched/scheduler.py", "def _clip_prefill_chunk_end", "def _clip_chunk")
    edited.add_statement("v1/engine/core_client.py", "_with_packed_prompt")
    edited.replace(
        "v1/core/sched/async_scheduler.py", "(Scheduler):\n", "(Scheduler):\n    def make_stats(self): ...\n"
    )
    edited.replace("engine/arg_utils.py", "import argparse", "import argparse  # A comment.")
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for path in (tmp_path / "vllm").rglob("*.py"):
            wheel.writestr(str(path.relative_to(tmp_path)), path.read_bytes())

    assert vllm_record.main(["diff", wheel.filename]) == 1
    *lines, _ = capsys.readouterr().out.splitlines()
    users = "scheduler.connectors.scheduler, scheduler.scheduler"
    assert lines == [
        f"added   vllm.v1.core.sched.async_scheduler:AsyncScheduler.make_stats  <-  {users}",
        f"gone    {SCHEDULER}._clip_prefill_chunk_end  <-  {users}",
        "changed vllm.v1.engine.core_client:_with_packed_prompt  <-  speedups.packed_ids (optional)",
    ]
    assert vllm_record.main(["diff", str(INSTALLED.parent)]) == 0


@pytest.mark.parametrize(
    ("path", "cause"),
    [("no-such.whl", "Cannot read"), ("README.md", "not a zip file"), ("docs", "no package named vllm")],
)
def test_the_command_refuses_what_is_not_vllm(path, cause):
    command = [sys.executable, "-m", "scripts.vllm_record", "diff", path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (1, True)


@pytest.mark.parametrize(
    ("version", "is_served"),
    [
        ("0.36.2", True),
        ("0.36.0+cu129", True),
        ("0.36.0.post1", True),
        ("0.36.1rc1.dev57+g1a2b3c4", False),
        ("0.360.0", False),
        ("dev", False),
    ],
)
def test_only_releases_of_the_recorded_series_are_served(monkeypatch, version, is_served):
    monkeypatch.setattr(vllm, "__version__", version)
    assert (find_refusal() is None) == is_served
