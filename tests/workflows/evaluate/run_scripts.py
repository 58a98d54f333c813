"""Runs several scripts in one launch. The argument is a JSON list of their command lines."""

import json
import runpy
import sys

from mte.cli.main import main
from mte.evaluation import knn

knn.QUERY_BLOCK = 4  # so that a few queries are shared out too

for script, *arguments in json.loads(sys.argv[1]):
    sys.argv = [script, *arguments]
    try:
        if script == "mte":
            main(arguments)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
