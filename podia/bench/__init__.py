"""`podia bench`: the stages' own code under a stopwatch, with no network."""
