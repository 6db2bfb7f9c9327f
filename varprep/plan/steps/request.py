"""The options of a run, as the planner takes them."""

from varprep.base.frozen import frozen


@frozen(kw_only=True)
class RunRequest:
    """Exactly one of `epochs`, `steps` and `tokens` gives the run's length."""

    epochs: float | None = None
    steps: int | None = None
    tokens: int | None = None
    batch_size: int = 1
    world_size: int = 1
    grad_accum: int = 1
    shuffle: bool = True
    repack: bool = False
    """Give the pieces fresh companions in every epoch, in the same number of rows. Only with `shuffle`."""
    remainder: str | None = None
    """How the last step is settled: "repeat" or "drop". None spreads repacked rows, and otherwise repeats."""
    max_per_row: int | None = None
    buckets: tuple[int, ...] = ()
    """Rising widths, the last equal to the rows' own. Only with one piece a row."""
    balance_steps: int = 1
    """Even out attention cost over this many steps; 0 is off."""
    seed: int = 0

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size * self.grad_accum
