"""What every `import torch` calls. It is outside `torch_pjrt`, since importing any part of that loads the device."""

import os

OFF = ("off", "0", "false", "no", "none")


def load() -> None:
    if os.environ.get("TORCH_PJRT_AUTOLOAD", "").strip().lower() not in ("", *OFF):
        import torch_pjrt  # noqa: F401 (it reads the variable too, as it may be what is importing torch)
