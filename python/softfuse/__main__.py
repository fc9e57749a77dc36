import sys

from softfuse.cli import main

sys.exit(main())
