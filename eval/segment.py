"""The segmentation probe, with the arguments of `mte eval segment`.

accelerate launch eval/segment.py MODEL --train SOURCE --test SOURCE
"""

import sys

from mte.cli.main import main

if __name__ == "__main__":
    main(["eval", "segment", *sys.argv[1:]])
