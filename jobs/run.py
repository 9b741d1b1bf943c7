"""`sparkdl-sync run` for spark-submit. It takes the same arguments."""

import sys

from sparkdl_sync.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
