"""The rendered layout: shards that hold the rows as a trainer reads them."""
