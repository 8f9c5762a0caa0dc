"""`continue_from`: which records earlier runs have used, and so what is left for this one.

Read it in this order:

1. `marks`: while a run trains, each lane notes the records that it has delivered beyond its readers' last anchors.
2. `history`: a saved state's marks and anchors, gathered for one source.
3. `matching` and `bequests`: which old sources had the files of a new one, and so leave it their use.
4. `claims`, `passes` and `settlement`: the histories are added up into how often each record has come.
5. `account`: that result, which the new run's states hold, and which tells its readers what is left.

`inherited` carries all that from run to run, and `leftovers` is edition 1's way of doing steps 4 and 5.
"""
