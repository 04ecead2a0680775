import sys

from sot_psdb.cli import main

sys.exit(main())
