"""Every threshold of the schedule, with its reason. Sizes of graphs are in ops, and work is that of `_ir/cost.py`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # From the settings and the platform.
    replays: bool = False
    pads: bool = True
    products_skip_padding: bool = False
    work_of_recording: int = 25_000  # that the device does while the host deals with one tensor

    # The tiers. A graph's count of runs moves it from replay to blocks to a whole program.
    most_replays: int = 16
    run_that_compiles_whole: int = 32  # in the background
    training_step_that_compiles_whole: int = 128  # its launches weigh less, and its compile more
    # The whole program takes over after this many times those runs, and not when its compile ends, so that runs repeat.
    wait_for_whole: int = 2
    largest_whole: int = 1 << 15  # beyond this or the next, a graph stays in blocks
    most_inputs_of_a_wide_whole: int = 1024

    # Replay is for graphs that are unlikely to come back.
    variants_before_replay: int = 3  # of the same ops that were compiled, and cannot be padded
    variants_before_warning: int = 8
    one_offs_before_replay: int = 4  # small graphs that were compiled, and seldom ran
    most_runs_of_a_one_off: int = 2
    largest_small_graph: int = 256
    most_work_of_a_small_graph: int = 1 << 26

    # Blocks start sooner and run slower. A training step will run many times, so it has to be larger.
    smallest_in_blocks: int = 640
    smallest_training_step_in_blocks: int = 3000
    fewest_turns: int = 6
    lengths_before_blocks: int = 2  # a loop that was compiled for this many counts of turns will have more
    smallest_wide_graph: int = 160  # a loop that takes new tensors at each turn is slow to compile much sooner
    fewest_wide_turns: int = 24
    smallest_block: int = 48  # a smaller one would cost more to launch than to run
    largest_block: int = 4096  # XLA's time grows faster than a graph does

    # Chunks are for a program that takes this much more memory than torch would. Less is not worth more programs.
    smallest_excess: int = 32 << 20
    excess_share: float = 0.5

    # A graph with collectives becomes one program when it comes back, and a training step that is not large at once.
    runs_before_joining: int = 2
    most_first_variants: int = 3  # of the same ops: DDP's first steps have as many
    # If its ops have had more, it needs this many of their recent runs.
    runs_of_a_joint_size: int = 6
    recent_joint_runs: int = 16

    # A compiled function with this many nodes is not unrolled with the loop around it.
    smallest_compiled_alone: int = 64

    # A forward pass starts early if the device needs between these multiples of the host's time for it.
    overlap_range: tuple[float, float] = (0.5, 4)

    # Padding starts once a family has had this many sizes.
    sizes_before_padding: int = 2
    largest_quick_compile: int = 64  # such a graph waits for one more size, unless its inputs are padded
    most_steady_sizes: int = 8  # a loop can have this many, and so can one step that collectives cut into pieces
    runs_until_steady: int = 24
    # A size with this many of its family's recent runs gets an exact program.
    runs_of_a_favourite: int = 32
    recent_runs: int = 128
    # A new bucket reaches above its largest size by the first factor that multiplies its work by no more than this.
    headrooms: tuple[tuple[float, float], ...] = ((8, 1.1), (4, 1.2), (2, 1.35), (1.5, 1.6), (1.25, math.inf))
    growth_to_keep_bounds: float = 1.1  # of the work, if that spares padded inputs a copy
    # A tighter bucket is added once it would have saved the work of its compile. These estimate that work.
    tensors_like_compiling_an_op: int = 1000
    tensors_like_a_launch: int = 16
    ops_of_any_compile: int = 64
