"""How a call reaches a backend: its route, its precision, and the `torch.library` operators."""

import torch  # noqa: F401  (first, since loading it loads this package's modules)
