import sys

from greenroom._cli import main

sys.exit(main())
