import sys

from pyaici.cli import main

sys.exit(main())
