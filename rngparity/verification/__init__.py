"""Compare the simulated device with a real GPU: `rngparity verify-gpu`.

`cases` lists what runs, `measuring` runs it in a process for each device, and `comparing` judges it.
"""
