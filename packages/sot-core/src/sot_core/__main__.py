"""``python -m sot_core script.py args...``"""

import sys

from sot_core.launcher.command import main

if __name__ == "__main__":
    main(sys.argv[1:])
