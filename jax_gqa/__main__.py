"""`python -m jax_gqa`"""

import sys

from jax_gqa._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
