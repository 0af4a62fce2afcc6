"""The wheel's `parorch` command, which becomes the program that lies in this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = str(Path(__file__).with_name("bin") / "parorch")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
