"""Keeps vllm_sink/compat/record.toml, the record of the vLLM code that the plugin relies on."""

import argparse
import itertools
import json
import sys
import zipfile
from pathlib import Path

from vllm_sink.compat import record
from vllm_sink.compat.record import Record
from vllm_sink.compat.source import ABSENT, SourceTree

HEADER = """\
# Written by `python -m scripts.vllm_record update`; see docs/new-vllm.md.
# A table is a module of vLLM. "-" has its file's digest; any other name has its own, then its users here.
"""


def diff(wheel: Path) -> int:
    source = SourceTree(wheel if wheel.is_dir() else _open_wheel(wheel))
    if source.file_digest("vllm") == ABSENT:
        sys.exit(f"{wheel} holds no package named vllm.")
    stored = Record.load()
    differences = stored.differences(source)
    for difference in differences:
        users = (user + " (optional)" * (user in stored.optional) for user in difference.entry.users)
        print(f"{difference.kind:8}{difference.entry.target}  <-  {', '.join(users)}")
    print(f"{len(differences)} of {len(stored.entries)} names differ from vLLM {stored.vllm_version}.")
    return 1 if differences else 0


def update() -> int:
    from scripts.survey import Survey

    survey = Survey()
    if problems := survey.problems + (survey.lost_overrides(Record.load()) if record.PATH.exists() else []):
        sys.exit("\n".join(problems))
    record.PATH.write_text(as_toml(survey.record))
    print(f"Recorded {len(survey.record.entries)} names of vLLM {survey.record.vllm_version}.")
    return 0


def as_toml(found: Record) -> str:
    lines = [
        f'{HEADER}version = "{found.vllm_version}"',
        f"optional = {json.dumps(found.optional, indent=2)}",
    ]
    for module, entries in itertools.groupby(found.entries, lambda entry: entry.module):
        lines += ["", f'["{module}"]', f'"-" = "{found.file_digests[module]}"']
        for entry in entries:
            lines.append(f'"{entry.target.partition(":")[2]}" = "{entry.digest} {" ".join(entry.users)}"')
    return "\n".join(lines) + "\n"


def _open_wheel(path: Path) -> zipfile.Path:
    try:
        return zipfile.Path(path)
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot read {path} as a wheel: {error}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.vllm_record", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("update", help="write the record anew, from the plugin and the installed vLLM")
    comparing = commands.add_parser(
        "diff", help="list what differs in another vLLM; exits with 1 if any does"
    )
    comparing.add_argument("wheel", type=Path, help="a vLLM wheel, or a folder that holds vllm/")
    args = parser.parse_args(argv)
    return update() if args.command == "update" else diff(args.wheel)


if __name__ == "__main__":
    sys.exit(main())
