"""Fine-tuning, with the arguments of `mte eval finetune`.

accelerate launch eval/finetune.py MODEL --train SOURCE --test SOURCE
"""

import sys

from mte.cli.main import main

if __name__ == "__main__":
    main(["eval", "finetune", *sys.argv[1:]])
