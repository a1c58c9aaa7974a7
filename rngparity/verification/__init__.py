"""Compare the simulated device with a real GPU: `rngparity verify-gpu`.

`cases` and `fusion_cases` run on both devices, and `card_checks` and `guard_checks` on the GPU alone.
`measuring` runs them in a process for each device, and `comparing` judges them.
"""
