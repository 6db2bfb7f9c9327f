"""The one planner. `mix` only records weights; which pieces are trained is decided here, after every cut.

`pool` readies the pieces, `queues` orders each source's with the least-trained first, and `drawing` takes from the
queues. A run is `weighted`, or else whole `epochs`. `results` makes the run or the blend, and its accounts.
"""
