"""`test.test_utils`: the progress lines and summaries of torch_xla's example scripts."""

import importlib
import importlib.util
import time
from collections.abc import Mapping
from typing import Any

from torch_pjrt._compat.xla import metrics, world


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print_line(kind: str, device: Any, **fields: Any) -> None:
    shown = {"Device": f"{device}/{world.global_ordinal()}", **fields, "Time": now()}
    print("|", kind, *(f"{name}={value}" for name, value in shown.items() if value is not None), flush=True)


def print_training_update(
    device: Any,
    step: int,
    loss: Any,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_line("Training", device, Epoch=epoch, Step=step, **figures)
    write_to_summary(summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(device: Any, accuracy: Any, epoch: int | None = None, step: int | None = None) -> None:
    _print_line("Test", device, Step=step, Epoch=epoch, Accuracy=None if accuracy is None else f"{accuracy:.2f}")


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    library = "tensorboardX" if importlib.util.find_spec("tensorboardX") else "torch.utils.tensorboard"
    writer = importlib.import_module(library).SummaryWriter(logdir)
    writer.add_scalar("TensorboardStartTimestamp", time.time(), 0)
    return writer


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= {f"{name}__Value": metrics.counter_value(name) for name in metrics.counter_names()}
        scalars |= {f"{name}__TotalSamples": (metrics.metric_data(name) or [0])[0] for name in metrics.metric_names()}
        scalars["aten_ops_sum"] = sum(metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops())
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()
