"""What every `import torch` calls. It is outside `torch_pjrt`, since importing any part of that loads the device."""

import os

_OFF = ("", "off", "0", "false", "no", "none")  # as in torch_pjrt/_runtime/settings.py


def load() -> None:
    if os.environ.get("TORCH_PJRT_AUTOLOAD", "").strip().lower() not in _OFF:
        import torch_pjrt  # noqa: F401 (it reads the variable too, as it may be what is importing torch)
