"""Choose a schedule for each dispatch: a tuned entry, else a rule, else the default."""
