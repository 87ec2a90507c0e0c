"""A server's install has no matplotlib."""

import sys
import tomllib
from pathlib import Path

import pytest
from commands import write_story
from support.engine import Remote
from support.tiny import tiny_model

from vllm_sink.tools.cli import main, parse


def test_only_the_plot_extra_asks_for_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = {"": project["dependencies"], **project["optional-dependencies"]}
    assert [extra for extra, names in needs.items() if "matplotlib" in str(names)] == ["plot"]


def test_a_command_prints_its_results_and_says_how_to_get_the_picture(tmp_path):
    def inspect(argv):
        import importlib
        import os

        sys.modules["matplotlib"] = None
        for module in ("eval.perplexity_report", "eval.recall_report", "bench.report"):
            importlib.import_module(f"vllm_sink.tools.{module}")
        os.chdir(tmp_path)
        return main(argv)

    with Remote() as child:
        assert (
            child.call(inspect, ["inspect", tiny_model(), "--text", str(write_story(tmp_path)), "--json"])
            == 0
        )
        assert "No picture was saved" in child.log and "[plot]" in child.log
    assert not list(tmp_path.glob("*.png"))


def test_a_picture_that_was_asked_for_is_refused_before_the_work(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        parse(["eval", "model", "--plot", "picture.png"])
    assert "pip install '.[plot]'" in capsys.readouterr().err
