"""The linear probe, with the arguments of `mte eval linear`.

accelerate launch eval/linear.py MODEL --train SOURCE --test SOURCE
"""

import sys

from mte.cli.main import main

if __name__ == "__main__":
    main(["eval", "linear", *sys.argv[1:]])
