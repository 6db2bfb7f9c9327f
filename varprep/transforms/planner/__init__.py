"""The one planner. `mix` only records weights; which pieces are trained is decided here, after every cut.

`results` makes a run or a saved blend, and its accounts. Read it first. It calls on:

- `continuing` and `holding_out`, for what earlier runs have trained and held out;
- `pool`, for what is known of each source's pieces, and `undoing`, which gets those back from a saved blend;
- `unweighted`, which repeats the given rows for whole epochs;
- `weighted`, which works out how much to draw. `queues` orders each source's pieces with the least-trained first,
  and `overlapping` allows for the examples that sources share. `choosing` takes some amount of each queue,
  `row_layout` puts that in rows, and `drawer` searches for the amounts that fill the run.
"""
