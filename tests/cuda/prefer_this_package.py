"""Goes beside a copy of the package as sitecustomize.py. An editable install would hide it."""

import sys

sys.meta_path[:] = [each for each in sys.meta_path if "splitfuse" not in type(each).__module__]
