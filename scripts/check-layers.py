#!/usr/bin/python3
"""check-layers.py FILE...: checks that sources under src/ include only the layers they may use."""

import re
import sys
from pathlib import Path

CONTRACT = "path"  # the files directly in path/, as against the paths in its folders
PATHS = {"path/local", "path/wire", "path/rdma"}

# A layer may use the layers in its row, and what those may use.
USES: dict[str, set[str]] = {
    "base": set(),
    "proto": {"base"},
    "control": {"base"},
    "proc": {"base", "control"},
    CONTRACT: {"base", "control"},
    **{path: {CONTRACT, "proto", "proc"} for path in PATHS},
    "sock": {CONTRACT, "proc"},
    "wait": {"sock"},
    "hook": {"wait"} | PATHS,
    "keeper": PATHS,
}
PROGRAM_USES = {"base", "control", "proto"}


def layer_of(name: str) -> str:
    folders = name.split("/")[:-1]
    return "/".join(folders[:2] if folders[0] == "path" else folders[:1])


def allowed(layer: str) -> set[str]:
    return {layer}.union(*(allowed(used) for used in USES.get(layer, PROGRAM_USES)))


def faults_in(file: Path) -> list[str]:
    layer = layer_of(file.relative_to("src").as_posix())
    faults = []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        include = re.match(r'\s*#\s*include\s*["<](.+/.+)[">]', line)
        if not include:
            continue
        name = include[1]
        if ".." in name:
            faults.append(f"{file}:{number}: name {name} from src/")
        elif Path("src", name).exists() and layer_of(name) not in allowed(layer):
            faults.append(f"{file}:{number}: {layer} may not use {layer_of(name)}")
    return faults


def main() -> None:
    faults = [fault for name in sys.argv[1:] for fault in faults_in(Path(name))]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
