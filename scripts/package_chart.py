"""Packages the Helm chart of a release, with that release's image as its default."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHART = Path(__file__).parents[1] / "helm" / "vllm-sink"
NO_IMAGE = '  repository: ""\n'


def chart_version() -> str:
    return re.findall(r"^version: &version (\S+)$", (CHART / "Chart.yaml").read_text(), re.MULTILINE)[0]


def package(image: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temp:
        chart = shutil.copytree(CHART, Path(temp) / CHART.name, ignore=shutil.ignore_patterns("__pycache__"))
        # Edited as text, so that `helm show values` keeps the comments.
        before, after = (chart / "values.yaml").read_text().split(NO_IMAGE)
        (chart / "values.yaml").write_text(f"{before}  repository: {json.dumps(image)}\n{after}")
        for command in (["lint", "--quiet", "--set=model=any"], ["package", f"--destination={folder}"]):
            if subprocess.run(["helm", *command, str(chart)]).returncode:
                sys.exit(f"helm {command[0]} failed.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.package_chart", description=__doc__)
    parser.add_argument("tag", help="the release's git tag: v and the version in Chart.yaml")
    parser.add_argument("image", help="the image's repository, without a tag")
    parser.add_argument("folder", type=Path, help="where to write the chart")
    args = parser.parse_args(argv)
    if args.tag != f"v{chart_version()}":
        sys.exit(f"The tag is {args.tag}, but helm/vllm-sink/Chart.yaml has the version {chart_version()}.")
    package(args.image, args.folder)


if __name__ == "__main__":
    main()
