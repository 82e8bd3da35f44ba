import sys

from podia.cli import main

sys.exit(main())
