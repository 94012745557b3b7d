import sys

from dbgext.cli import main

sys.exit(main())
