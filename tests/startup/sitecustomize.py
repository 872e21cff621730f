"""Read by each Python that a test starts. There are hundreds, and most of their time goes to imports."""

import gc
import os
import sys
from pathlib import Path

if "PYTEST_CURRENT_TEST" in os.environ:
    gc.set_threshold(200_000)
    # As where only the product is installed. pyarrow imports pandas if it can.
    if "TEST_NEEDS_PANDAS" not in os.environ:
        sys.path.insert(0, str(Path(__file__).with_name("without")))
