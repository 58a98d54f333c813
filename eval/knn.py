"""k-NN, with the arguments of `mte eval knn`.

accelerate launch eval/knn.py MODEL --train SOURCE --test SOURCE
"""

import sys

from mte.cli.main import main

if __name__ == "__main__":
    main(["eval", "knn", *sys.argv[1:]])
