"""Finding examples by what they hold: conditions, copies, near copies and passages of a test set."""
