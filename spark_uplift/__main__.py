import sys

from spark_uplift.cli.main import main

sys.exit(main())
